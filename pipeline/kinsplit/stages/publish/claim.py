"""Which job an output folder belongs to, by its `_CLAIM` (written first) and `_SUCCESS` (last)."""

import uuid
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from kinsplit.config.job import Job
from kinsplit.config.settings import flag
from kinsplit.core.digests import digest
from kinsplit.core.errors import OutputTakenError, SettingsError
from kinsplit.results.inspection_reports import REPORTS
from kinsplit.results.report import FORMAT_VERSION, Findings
from kinsplit.stages.publish.output_files import CLAIM, PAGE, REPORT, SERIES_LOG, SUCCESS, Success
from kinsplit.storage import store
from kinsplit.tables.folders import FOLDERS
from kinsplit.tables.listing import Listing, StoredListing

Model = TypeVar("Model", bound=BaseModel)


class Claim(BaseModel):
    """The content of `_CLAIM`: the settings and input files that decide a job's result."""

    format_version: int
    command: str = "run"
    fingerprint: str
    #: Tells this claim from an earlier one of the same job, whose files may be gone.
    token: str
    settings: dict[str, Any]
    listing: StoredListing


def new_claim(job: Job, listing: Listing) -> Claim:
    """Return a job's claim. Its fingerprint is the same in every run, and its token is new."""
    settings, stored = job.answer_settings(), TypeAdapter(StoredListing).dump_python(listing)
    return Claim(
        format_version=FORMAT_VERSION,
        command=job.command,
        fingerprint=digest(job.command, sorted(settings.items()), stored),
        token=uuid.uuid4().hex,
        settings=settings,
        listing=listing,
    )


def parse(model: type[Model], url: str, data: bytes) -> Model:
    """Parse the JSON that was read from `url`. Raises `OutputTakenError` if it is not valid."""
    try:
        return model.model_validate_json(data)
    except ValidationError:
        raise OutputTakenError(
            f"{url} was not written by kinsplit, or is damaged. Choose another --output."
        ) from None


def read(model: type[Model], url: str) -> Model | None:
    """Read and `parse` a file, or return None if it is missing."""
    data = store.read_if_present(url)
    return None if data is None else parse(model, url, data)


def create(url: str, model: Model) -> Model:
    """Write a model unless the file exists, and return what the file then holds."""
    return parse(type(model), url, store.create(url, model.model_dump_json().encode()))


def with_deleted_previous(job: Job, listing: Listing) -> Listing:
    """Return the listing, with any deleted `--previous` output as the stored claim lists it.

    So a finished job stays finished when the output that it continued is deleted.
    """
    present = listing.of("--previous")
    if len(present) < len(job.earlier_outputs) and (stored := read(Claim, f"{job.output}/{CLAIM}")):
        others = {what: files for what, files in listing.others.items() if what not in present}
        return listing._replace(others=others | stored.listing.of("--previous") | present)
    return listing


def arrived(stored: Claim, listing: Listing) -> list[str]:
    """Return the URLs of the shards that are listed now, and were not when the claim was made."""
    return sorted(shard.file.url for shard in {*listing.shards} - {*stored.listing.shards})


def changed(stored: Claim, listing: Listing) -> list[str]:
    """Return the URLs of the claim's shards that have since been replaced or removed."""
    return sorted(shard.file.url for shard in {*stored.listing.shards} - {*listing.shards})


def taken(output: str, difference: str = "", *, is_finished: bool = True) -> OutputTakenError:
    """Return the error for an output that belongs to another job, which differs as described."""
    state = "the result" if is_finished else "the unfinished run"
    remedy = "" if is_finished else ", or delete this one if that run has stopped"
    job = f"another job: {difference}" if difference else "another job"
    return OutputTakenError(f"{output} holds {state} of {job}. Choose another --output{remedy}.")


def check_known_to_be_same(output: str, listing: Listing) -> None:
    """Raise `OutputTakenError` if a shard has no version, and so may have changed unnoticed.

    Call it for an output that holds a result of these settings and of shards of these sizes.
    """
    if urls := listing.unversioned:
        raise OutputTakenError(
            f"{output} holds a result of these settings. But the store of {urls[0]} gives no "
            "version, so that file may have changed. Choose another --output, or copy the shards."
        )


def _setting(claim: Claim, name: str) -> object:
    field = Job.model_fields.get(name)
    if name in claim.settings or field is None:
        return claim.settings.get(name)
    return to_jsonable_python(field.default)


def _check_same_job(output: str, stored: Claim, claim: Claim, *, is_finished: bool) -> None:
    if stored.command != claim.command:
        raise taken(output, f"`kinsplit {stored.command}` wrote it", is_finished=is_finished)
    differences = [
        f"{flag(name)} was {_setting(stored, name)!r}, not {_setting(claim, name)!r}"
        for name in sorted(stored.settings.keys() | claim.settings.keys())
        if stored.settings.get(name) != claim.settings.get(name)
    ]
    differences += [f"{url} has changed or gone" for url in changed(stored, claim.listing)]
    if is_finished:
        differences += [f"{url} is new" for url in arrived(stored, claim.listing)]
    if differences:
        raise taken(output, differences[0], is_finished=is_finished)


def result(output: str, claim: Claim) -> Findings | None:
    """Return the report if this job has finished in the folder, or None if no job has.

    Raises `OutputTakenError` if another job has, or if the report is missing.
    """
    if (success := read(Success, f"{output}/{SUCCESS}")) is None:
        return None
    if success.fingerprint != claim.fingerprint:
        if stored := read(Claim, f"{output}/{CLAIM}"):
            _check_same_job(output, stored, claim, is_finished=True)
        raise taken(output)
    if (report := read(REPORTS[claim.command], f"{output}/{REPORT}")) is None:
        raise OutputTakenError(
            f"{output} is finished, but lacks {REPORT}. Choose another --output."
        )
    return report


def _is_there(url: str) -> bool:
    return bool(store.stat(url) or store.files_under(url))


def _ownership(output: str, claim: Claim) -> tuple[Claim | None, Findings | None]:
    stored, report = store.together(
        output, partial(read, Claim, f"{output}/{CLAIM}"), partial(result, output, claim)
    )
    if stored and not report:
        _check_same_job(output, stored, claim, is_finished=False)
    return stored, report


def inspect(output: str, claim: Claim) -> tuple[Claim | None, Findings | None]:
    """Return this job's earlier claim on the folder and its report, each if there is one.

    It writes nothing. Raises `OutputTakenError` if the folder has another job's claim or files, and
    `SettingsError` if it is a series.
    """
    if store.stat(output):
        raise OutputTakenError(f"--output {output} is a file. Name a folder.")
    if any(found := _ownership(output, claim)):
        return found
    if store.files_under(f"{output}/{SERIES_LOG}"):
        raise SettingsError(f"--output {output} is a series. Pass it as --series to continue it.")
    urls = [f"{output}/{name}" for name in (REPORT, PAGE, *FOLDERS)]
    are_there = store.together(output, *(partial(_is_there, url) for url in urls))
    # Asked again, since another driver may be writing: its claim comes before its files.
    if any(are_there) and not any(found := _ownership(output, claim)):
        url = urls[are_there.index(True)]
        raise OutputTakenError(f"{url} exists but is not from this job. Choose another --output.")
    return found


def stake(output: str, claim: Claim) -> Claim:
    """Claim the folder unless it is claimed, and return the claim that is stored.

    Raises `OutputTakenError` if that has other settings, or shards that have changed since.
    """
    stored = create(f"{output}/{CLAIM}", claim)
    _check_same_job(output, stored, claim, is_finished=False)
    return stored
