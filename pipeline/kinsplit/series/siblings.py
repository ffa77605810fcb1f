"""The finished splits in a folder, and refusing a run that would ignore what they trained on."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kinsplit.errors import DeniedError, SettingsError
from kinsplit.incremental.previous import Previous
from kinsplit.job import STEP_SETTINGS, Job
from kinsplit.output.claim import Claim
from kinsplit.output.files import CLAIM, REPORT, SERIES_LOG, SUCCESS
from kinsplit.reading.listing import Listed
from kinsplit.runtime import store

Model = TypeVar("Model", bound=BaseModel)
T = TypeVar("T")

#: Of a folder with more, only those whose names are most like the output's are looked at.
MAX_SIBLINGS = 1000
_AT_ONCE = 16


class _Link(BaseModel):
    fingerprint: str
    merged: dict[str, str] = {}


class _Continuing(BaseModel):
    """As much of a report as says which split it continues."""

    fingerprint: str
    previous: _Link | None = None


def finished(model: type[Model], name: str, output: str) -> Model | None:
    """A file of an output, if that is finished and the file can be read as the model."""
    with suppress(ValidationError, DeniedError, PermissionError):
        if store.stat(f"{output}/{SUCCESS}"):
            return model.model_validate_json(store.read_if_present(f"{output}/{name}") or b"")
    return None


def candidates(names: Sequence[str]) -> list[str]:
    """The folders that may be outputs."""
    return [n for n in names if n != SERIES_LOG and not n.endswith((".work", ".ledger"))]


def lasting_settings(claim: Claim) -> dict[str, Any]:
    """Those that stay the same from one run of a schedule to the next."""
    return {n: v for n, v in claim.settings.items() if n not in (*STEP_SETTINGS, "forget")}


def shards(claim: Claim) -> list[Listed]:
    """Those of the corpus, and of the other inputs of its `lasting_settings`."""
    listing = claim.listing
    passing = listing.of("--previous") | listing.of("--forget")
    others = {what: files for what, files in listing.others.items() if what not in passing}
    return listing._replace(others=others).shards


def _names_beside(output: str) -> list[str]:
    folder, _, name = output.rpartition("/")
    # A bucket has no folder around it, and a job may be allowed to list only its own.
    with suppress(DeniedError, PermissionError):
        if not folder.endswith(":/"):
            return [other for other in store.folders_in(folder or "/") if other != name]
    return []


def _beside(
    output: str, names: Sequence[str], read: Callable[[str], T | None]
) -> Iterator[tuple[str, T]]:
    """What `read` finds in these folders beside an output. Of like names, the last comes first."""
    folder, _, name = output.rpartition("/")

    def likeness(other: str) -> tuple[int, str]:
        return sum(takewhile(bool, map(operator.eq, other, name))), other

    names = sorted(candidates(names), key=likeness)
    urls = [f"{folder}/{other}" for other in names[::-1][:MAX_SIBLINGS]]
    for start in range(0, len(urls), _AT_ONCE):
        found = zip(urls[start:], store.in_threads(read, urls[start:][:_AT_ONCE]), strict=False)
        yield from ((url, value) for url, value in found if value)


def check_alone(job: Job, claim: Claim, previous: Previous | None) -> None:
    """Raises `SettingsError` if the run would leak what a split beside it has trained on."""
    if job.series or job.independent:
        return
    folder, names = job.output.rpartition("/")[0], _names_beside(job.output)
    if SERIES_LOG in names:
        raise SettingsError(
            f"{folder} is a series, and this run would not be part of it. Pass --series {folder}, "
            "or --independent for a split whose scores do not compare with those."
        )
    if previous:
        _check_not_continued(job, previous, job.output, names)
        if previous.output.rpartition("/")[0] != folder:
            _check_not_continued(job, previous, previous.output, _names_beside(previous.output))
        return
    for url, other in _beside(job.output, names, partial(finished, Claim, CLAIM)):
        is_same_job = other.command == "run" and lasting_settings(other) == lasting_settings(claim)
        if is_same_job and shards(other) != shards(claim):
            raise SettingsError(
                f"{url} is a split of this job on other shards. A fresh draw would test on rows "
                f"that it trains on. Pass --series {folder} to continue all the splits in that "
                f"folder, --previous {url} if no other has been trained on, or --independent to "
                "draw afresh."
            )


def _check_not_continued(job: Job, previous: Previous, output: str, names: Sequence[str]) -> None:
    taken = {split.report.fingerprint: split.output for split in previous.splits}
    for url, report in _beside(output, names, partial(finished, _Continuing, REPORT)):
        if not report.previous or report.fingerprint in taken or url == job.output:
            continue
        continued = {report.previous.fingerprint, *report.previous.merged.values()}
        for fingerprint in sorted(continued & taken.keys()):
            raise SettingsError(
                f"{url} has continued {taken[fingerprint]} already, and this run would not know "
                f"what has trained since. Pass --series {url.rpartition('/')[0]} in place of "
                "--previous, or name the latest split, or pass --independent to fork the chain."
            )
