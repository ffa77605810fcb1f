"""The log that makes a series one chain, and `latest.json`, which follows it.

Entries are numbered and created only if absent. A run adds the entry after that of the split which
it continues, once its files are checked and before any is in place. So of two runs that continue
one split, only one ever looks finished.
"""

from contextlib import suppress
from datetime import datetime

from pydantic import BaseModel, Field, ValidationError

from kinsplit.answers import Run
from kinsplit.errors import InputError
from kinsplit.output.files import LATEST, SERIES_LOG, SUCCESS, Success
from kinsplit.report import FORMAT_VERSION, Latest, Report
from kinsplit.runtime import store


class Entry(BaseModel):
    format_version: int = FORMAT_VERSION
    #: One run. The first entry also has, before it, the splits that the folder held already.
    runs: list[Run] = Field(min_length=1)


def as_run(name: str, report: Report, time: datetime | None) -> Run:
    assert report.guarantee
    chain = report.previous
    return Run(
        name=name,
        fingerprint=report.fingerprint,
        time=time,
        rows=report.inputs.rows,
        sizes=report.sizes,
        guarantee=report.guarantee,
        changes=chain.changes if chain else None,
        new_rows=chain.new_rows if chain else None,
    )


def entry_url(root: str, number: int) -> str:
    return f"{root}/{SERIES_LOG}/{number:06}.json"


def numbers(root: str) -> list[int]:
    """Those of the entries, ascending."""
    files = store.files_under(f"{root}/{SERIES_LOG}")
    names = (file.url.rpartition("/")[2].removesuffix(".json") for file in files)
    return sorted(int(name) for name in names if name.isdecimal())


def _as_json(model: BaseModel) -> bytes:
    return model.model_dump_json(indent=2).encode() + b"\n"


def _parsed(url: str, data: bytes | None) -> Entry:
    try:
        entry = Entry.model_validate_json(data or b"")
    except ValidationError:
        raise InputError(f"{url} is missing or damaged. Restore it.") from None
    if entry.format_version > FORMAT_VERSION:
        raise InputError(f"{url} has format version {entry.format_version}. Upgrade kinsplit.")
    return entry


def read(root: str, number: int) -> Entry:
    return _parsed(url := entry_url(root, number), store.read_if_present(url))


def runs(root: str) -> list[Run]:
    """In the order of the chain."""
    entries = store.in_threads(lambda number: read(root, number), numbers(root))
    return [run for entry in entries for run in entry.runs]


def append(root: str, number: int, new: list[Run]) -> Run:
    """Add the entry unless it exists. Returns the run that then has this place in the chain."""
    url = entry_url(root, number)
    return _parsed(url, store.create(url, _as_json(Entry(runs=new)))).runs[-1]


def is_finished(root: str, run: Run) -> bool:
    """Whether its folder holds that very split."""
    data = store.read_if_present(f"{root}/{run.name}/{SUCCESS}")
    with suppress(ValidationError):
        return Success.model_validate_json(data or b"").fingerprint == run.fingerprint
    return False


def current(root: str) -> Latest | None:
    """The last split of the log or, while that one's files are put in place, the one before."""
    for number in numbers(root)[:-3:-1]:
        if is_finished(root, run := read(root, number).runs[-1]):
            fields = {name: getattr(run, name) for name in ("fingerprint", "sizes", "guarantee")}
            return Latest(output=f"{root}/{run.name}", **fields)
    return None


def announce(root: str) -> Latest | None:
    """Bring `latest.json` up to date with the log, and return what it names."""
    latest = current(root)
    if latest and announced(root) != latest:
        store.refresh(f"{root}/{LATEST}", lambda: _as_json(current(root) or latest))
    return latest


def announced(root: str) -> Latest | None:
    """What `latest.json` names, if it is there and kinsplit wrote it."""
    with suppress(ValidationError):
        return Latest.model_validate_json(store.read_if_present(f"{root}/{LATEST}") or b"")
    return None


def resolved(url: str) -> str:
    """The current split of a series, wherever that now lies. Any other URL stays as it is."""
    latest = announced(url)
    return f"{url}/{latest.output.rpartition('/')[2]}" if latest else url
