"""The log that makes a series one chain, and `latest.json`, which follows it.

Entries are numbered and created only if absent. A run adds the entry after that of the split which
it continues, once its files are checked and before any is in place. So of two runs that continue
one split, only one ever looks finished.
"""

from contextlib import suppress
from datetime import datetime

from pydantic import BaseModel, Field, ValidationError

from kinsplit.core.errors import InputError
from kinsplit.results.answers import Run
from kinsplit.results.report import FORMAT_VERSION, Latest, Report
from kinsplit.stages.publish.output_files import LATEST, SERIES_LOG, SUCCESS, Success
from kinsplit.storage import store


class Entry(BaseModel):
    """One stored file of the log."""

    format_version: int = FORMAT_VERSION
    #: One run. The first entry also has, before it, the splits that the folder held already.
    runs: list[Run] = Field(min_length=1)


def as_run(name: str, report: Report, time: datetime | None) -> Run:
    """Return the log's record of a finished split, whose folder in the series is `name`."""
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
    """Return the numbers of the log's entries, in ascending order."""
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
    """Return an entry. Raises `InputError` if it is missing, damaged or of a later format."""
    return _parsed(url := entry_url(root, number), store.read_if_present(url))


def runs(root: str) -> list[Run]:
    """Return all the runs in the log, oldest first."""
    entries = store.in_threads(lambda number: read(root, number), numbers(root))
    return [run for entry in entries for run in entry.runs]


def append(root: str, number: int, new: list[Run]) -> Run:
    """Add the entry unless it exists. Return its last run, which is another's if it existed."""
    url = entry_url(root, number)
    return _parsed(url, store.create(url, _as_json(Entry(runs=new)))).runs[-1]


def is_finished(root: str, run: Run) -> bool:
    """Whether the run's folder holds a finished split with the run's fingerprint."""
    data = store.read_if_present(f"{root}/{run.name}/{SUCCESS}")
    with suppress(ValidationError):
        return Success.model_validate_json(data or b"").fingerprint == run.fingerprint
    return False


def current(root: str) -> Latest | None:
    """Return the log's last split or, while that is not finished, the one before.

    Returns None if neither is finished.
    """
    for number in numbers(root)[:-3:-1]:
        if is_finished(root, run := read(root, number).runs[-1]):
            fields = {name: getattr(run, name) for name in ("fingerprint", "sizes", "guarantee")}
            return Latest(output=f"{root}/{run.name}", **fields)
    return None


def announce(root: str) -> Latest | None:
    """Bring `latest.json` up to date with the log, and return what it names."""
    latest = current(root)
    if latest and announced(root) != latest:
        store.write_latest(f"{root}/{LATEST}", lambda: _as_json(current(root) or latest))
    return latest


def announced(root: str) -> Latest | None:
    """Return what `latest.json` names, or None if it is missing or not kinsplit's."""
    with suppress(ValidationError):
        return Latest.model_validate_json(store.read_if_present(f"{root}/{LATEST}") or b"")
    return None


def resolved(url: str) -> str:
    """If `url` is a series, return the URL of its current split. Otherwise return `url`.

    The result is below `url` even if the series has been moved.
    """
    latest = announced(url)
    return f"{url}/{latest.output.rpartition('/')[2]}" if latest else url
