"""Who owns an output folder: the claim that a run makes first, and `_SUCCESS`, written last."""

import uuid
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from kinsplit.errors import OutputTakenError, SettingsError
from kinsplit.inspection_reports import REPORTS
from kinsplit.job import Job
from kinsplit.output.files import CLAIM, PAGE, REPORT, SERIES_LOG, SUCCESS, Success
from kinsplit.reading.folders import FOLDERS
from kinsplit.reading.listing import Listing
from kinsplit.report import FORMAT_VERSION, Findings
from kinsplit.runtime import store
from kinsplit.runtime.digests import digest
from kinsplit.settings import flag

Model = TypeVar("Model", bound=BaseModel)


class Claim(BaseModel):
    """A job, as far as it decides the answer."""

    format_version: int
    command: str = "run"
    fingerprint: str
    #: Tells this claim from an earlier one of the same job, whose files may be gone.
    token: str
    settings: dict[str, Any]
    listing: Listing


def new_claim(job: Job, listing: Listing) -> Claim:
    settings = job.answer_settings()
    return Claim(
        format_version=FORMAT_VERSION,
        command=job.command,
        fingerprint=digest(job.command, sorted(settings.items()), listing),
        token=uuid.uuid4().hex,
        settings=settings,
        listing=listing,
    )


def parse(model: type[Model], url: str, data: bytes) -> Model:
    try:
        return model.model_validate_json(data)
    except ValidationError:
        raise OutputTakenError(
            f"{url} was not written by kinsplit, or is damaged. Choose another --output."
        ) from None


def read(model: type[Model], url: str) -> Model | None:
    data = store.read_if_present(url)
    return None if data is None else parse(model, url, data)


def with_deleted_previous(job: Job, listing: Listing) -> Listing:
    """A finished job stays finished when the output that it continued is cleared away."""
    are_gone = len(listing.of("--previous")) < len(job.earlier_outputs)
    if are_gone and (held := read(Claim, f"{job.output}/{CLAIM}")):
        present = listing.of("--previous")
        others = {what: files for what, files in listing.others.items() if what not in present}
        return listing._replace(others=others | held.listing.of("--previous") | present)
    return listing


def arrived(held: Claim, listing: Listing) -> list[str]:
    """The shards that are there now and were not when the claim was made."""
    return sorted(shard.file.url for shard in {*listing.shards} - {*held.listing.shards})


def changed(held: Claim, listing: Listing) -> list[str]:
    """The claim's shards that have since been replaced or removed."""
    return sorted(shard.file.url for shard in {*held.listing.shards} - {*listing.shards})


def taken(output: str, difference: str = "", *, is_finished: bool = True) -> OutputTakenError:
    state = "the result" if is_finished else "the unfinished run"
    remedy = "" if is_finished else ", or delete this one if that run has stopped"
    return OutputTakenError(
        f"{output} holds {state} of another job{': ' * bool(difference)}{difference}. "
        f"Choose another --output{remedy}."
    )


def check_known_to_be_same(output: str, listing: Listing) -> None:
    """For an output that holds a result of these settings, and of shards of these sizes."""
    for url in listing.unversioned[:1]:
        raise OutputTakenError(
            f"{output} holds a result of these settings, but the store of {url} gives no version, "
            "so it may have changed since. Choose another --output, or copy the shards."
        )


def _setting(claim: Claim, name: str) -> object:
    field = Job.model_fields.get(name)
    if name in claim.settings or field is None:
        return claim.settings.get(name)
    return to_jsonable_python(field.default)


def _check_same_job(output: str, held: Claim, own: Claim, *, is_finished: bool) -> None:
    if held.command != own.command:
        raise taken(output, f"`kinsplit {held.command}` wrote it", is_finished=is_finished)
    differences = [
        f"{flag(name)} was {_setting(held, name)!r}, not {_setting(own, name)!r}"
        for name in sorted(held.settings.keys() | own.settings.keys())
        if held.settings.get(name) != own.settings.get(name)
    ]
    differences += [f"{url} has changed or gone" for url in changed(held, own.listing)]
    if is_finished:
        differences += [f"{url} is new" for url in arrived(held, own.listing)]
    if differences:
        raise taken(output, differences[0], is_finished=is_finished)


def result(output: str, own: Claim) -> Findings | None:
    """The report, if this job has finished. Raises `OutputTakenError` if another has."""
    if (success := read(Success, f"{output}/{SUCCESS}")) is None:
        return None
    if success.fingerprint != own.fingerprint:
        if held := read(Claim, f"{output}/{CLAIM}"):
            _check_same_job(output, held, own, is_finished=True)
        raise taken(output)
    if (report := read(REPORTS[own.command], f"{output}/{REPORT}")) is None:
        raise OutputTakenError(
            f"{output} is finished, but lacks {REPORT}. Choose another --output."
        )
    return report


def _is_there(url: str) -> bool:
    return bool(store.stat(url) or store.files_under(url))


def _ownership(output: str, own: Claim) -> tuple[Claim | None, Findings | None]:
    held, report = store.together(
        output, partial(read, Claim, f"{output}/{CLAIM}"), partial(result, output, own)
    )
    if held and not report:
        _check_same_job(output, held, own, is_finished=False)
    return held, report


def inspect(output: str, own: Claim) -> tuple[Claim | None, Findings | None]:
    """This job's earlier claim on the folder, and its report if it finished. Writes nothing."""
    if store.stat(output):
        raise OutputTakenError(f"--output {output} is a file. Name a folder.")
    if any(found := _ownership(output, own)):
        return found
    if store.files_under(f"{output}/{SERIES_LOG}"):
        raise SettingsError(f"--output {output} is a series. Pass it as --series to continue it.")
    urls = [f"{output}/{name}" for name in (REPORT, PAGE, *FOLDERS)]
    are_there = store.together(output, *(partial(_is_there, url) for url in urls))
    # Asked again, since another driver may be writing: its claim comes before its files.
    if any(are_there) and not any(found := _ownership(output, own)):
        url = urls[are_there.index(True)]
        raise OutputTakenError(f"{url} exists and is not this job's. Choose another --output.")
    return found


def stake(output: str, own: Claim) -> Claim:
    """Claim the folder unless it is claimed, and return the claim that holds."""
    url = f"{output}/{CLAIM}"
    held = parse(Claim, url, store.create(url, own.model_dump_json().encode()))
    _check_same_job(output, held, own, is_finished=False)
    return held
