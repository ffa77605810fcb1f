"""Who owns an output folder: the claim that a run makes first, and `_SUCCESS`, written last."""

import hashlib
import uuid
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kinsplit.errors import OutputTakenError
from kinsplit.job import flag
from kinsplit.reading.listing import Listing
from kinsplit.report import FORMAT_VERSION, Report
from kinsplit.runtime import store
from kinsplit.runtime.tasks import digest

CLAIM, SUCCESS, REPORT = "_CLAIM", "_SUCCESS", "report.json"
_RESULTS = ("manifest", "links", REPORT)
Model = TypeVar("Model", bound=BaseModel)


class Written(BaseModel):
    """A file of the output, by its path below the folder."""

    path: str
    size: int
    sha256: str


def written(path: str, data: bytes) -> Written:
    return Written(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())


class Success(BaseModel):
    format_version: int
    fingerprint: str
    files: list[Written]


class Claim(BaseModel):
    """A job, as far as it decides the answer."""

    format_version: int
    fingerprint: str
    #: Tells this claim from an earlier one of the same job, whose files may be gone.
    token: str
    settings: dict[str, Any]
    listing: Listing


def new_claim(settings: dict[str, Any], listing: Listing) -> Claim:
    return Claim(
        format_version=FORMAT_VERSION,
        fingerprint=digest(settings, listing),
        token=uuid.uuid4().hex,
        settings=settings,
        listing=listing,
    )


def _parse(model: type[Model], url: str, data: bytes) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError:
        raise OutputTakenError(
            f"{url} was not written by kinsplit, or is damaged. Choose another --output."
        ) from None


def _read(model: type[Model], url: str) -> Model | None:
    data = store.read_if_present(url)
    return None if data is None else _parse(model, url, data)


def arrived(held: Claim, listing: Listing) -> list[str]:
    """The shards that are there now and were not when the claim was made."""
    return sorted(shard.file.url for shard in {*listing.shards} - {*held.listing.shards})


def changed(held: Claim, listing: Listing) -> list[str]:
    """The claim's shards that have since been replaced or removed."""
    return sorted(shard.file.url for shard in {*held.listing.shards} - {*listing.shards})


def _check_same_job(output: str, held: Claim, own: Claim, *, is_finished: bool) -> None:
    differences = [
        f"{flag(name)} was {held.settings.get(name)!r}, not {own.settings.get(name)!r}"
        for name in sorted(held.settings.keys() | own.settings.keys())
        if held.settings.get(name) != own.settings.get(name)
    ]
    differences += [f"{url} has changed or gone" for url in changed(held, own.listing)]
    if is_finished:
        differences += [f"{url} is new" for url in arrived(held, own.listing)]
    if differences:
        state = "the result" if is_finished else "the unfinished run"
        remedy = "" if is_finished else ", or delete this one if that run has stopped"
        raise OutputTakenError(
            f"{output} holds {state} of another job: {differences[0]}. "
            f"Choose another --output{remedy}."
        )


def inspect(output: str, own: Claim) -> tuple[Claim | None, Report | None]:
    """This job's earlier claim on the folder, and its report if it finished. Writes nothing."""
    if store.stat(output):
        raise OutputTakenError(f"--output {output} is a file. Name a folder.")
    held = _read(Claim, f"{output}/{CLAIM}")
    if held is None:
        for url in (f"{output}/{name}" for name in (SUCCESS, *_RESULTS)):
            if store.stat(url) or store.files_under(url):
                raise OutputTakenError(
                    f"{url} exists and is not this job's. Choose another --output."
                )
        return None, None
    is_finished = _read(Success, f"{output}/{SUCCESS}") is not None
    _check_same_job(output, held, own, is_finished=is_finished)
    return held, _read(Report, f"{output}/{REPORT}") if is_finished else None


def stake(output: str, own: Claim) -> Claim:
    """Claim the folder unless it is claimed, and return the claim that holds."""
    url = f"{output}/{CLAIM}"
    held = _parse(Claim, url, store.create(url, own.model_dump_json().encode()))
    _check_same_job(output, held, own, is_finished=False)
    return held


def release(output: str) -> None:
    """Take back an unfinished run's files and its claim."""
    if not store.stat(f"{output}/{SUCCESS}"):
        for name in (*_RESULTS, CLAIM):
            store.remove(f"{output}/{name}")
        store.remove_if_empty(output)


def finish(output: str, report: Report, files: list[Written]) -> Report:
    """Write the report, then `_SUCCESS`. If another driver came first, its report stands."""
    url = f"{output}/{REPORT}"
    data = store.create(url, report.model_dump_json(indent=2).encode() + b"\n")
    files = [*sorted(files, key=lambda file: file.path), written(REPORT, data)]
    success = Success(format_version=FORMAT_VERSION, fingerprint=report.fingerprint, files=files)
    store.create(f"{output}/{SUCCESS}", success.model_dump_json(indent=2).encode() + b"\n")
    return _parse(Report, url, data)
