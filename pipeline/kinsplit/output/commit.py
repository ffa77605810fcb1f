"""Putting one checked result in place, however many drivers have one and whenever they die.

Two drivers of one job may find different links, so their files must not mix. Each stages its own
in `_pending`. The first to create the commit there decides which files the output gets, and any
driver can then copy them into place. No file in place is ever overwritten.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from kinsplit.errors import LostFileError, OutputTakenError
from kinsplit.inspection_reports import REPORTS
from kinsplit.output import claim as claims
from kinsplit.output.claim import Claim
from kinsplit.output.files import (
    CLAIM,
    PENDING,
    REPORT,
    SUCCESS,
    Staged,
    Success,
    data_files,
    written,
)
from kinsplit.reading.folders import FOLDERS
from kinsplit.report import FORMAT_VERSION, Findings
from kinsplit.runtime import store
from kinsplit.runtime.store import OWN
from kinsplit.runtime.tasks import Stage

_COMMIT = f"{PENDING}/{OWN}commit.json"
#: The files that one task copies. Small ones are many, and the largest hold a block's rows.
_TASK_FILES = 8


class Commit(BaseModel):
    fingerprint: str
    files: list[Staged]
    #: The text of `report.json`.
    report: str


def find(output: str) -> Commit | None:
    return claims.read(Commit, f"{output}/{_COMMIT}")


def propose(output: str, claim: Claim, report: Findings, files: list[Staged]) -> Commit:
    """Returns the commit that stands, which may be another driver's."""
    # Another driver may have released the claim meanwhile.
    if claims.stake(output, claim).fingerprint != claim.fingerprint:
        raise claims.taken(output, is_finished=False)
    text = report.model_dump_json(indent=2) + "\n"
    own = Commit(fingerprint=claim.fingerprint, files=files, report=text)
    url = f"{output}/{_COMMIT}"
    return claims.parse(Commit, url, store.create(url, own.model_dump_json().encode()))


def _foreign(url: str) -> OutputTakenError:
    return OutputTakenError(f"{url} does not belong to the split. Move it, and run the job again.")


def _put(url: str, data: bytes) -> None:
    store.create(url, data)
    if store.read(url) != data:
        raise _foreign(url)


def _place(output: str, files: Sequence[Staged]) -> int:
    """Returns how many files are lost: neither staged nor in place."""

    def place(staged: Staged) -> bool:
        url = f"{output}/{staged.file.path}"
        try:
            data = staged.read(output)
        except (FileNotFoundError, LostFileError):
            return not staged.file.is_content(store.read_if_present(url))
        _put(url, data)
        return False

    return sum(store.in_threads(place, files))


def _total(counts: list[int]) -> int:
    return sum(counts)


def complete(stage: Stage, output: str, claim: Claim, commit: Commit) -> Findings:
    """Copy the commit's files into place, then write the report and `_SUCCESS`."""
    # A commit goes only after `_SUCCESS` is there, so whoever made a second one sees that.
    if report := claims.result(output, claim):
        return report
    if commit.fingerprint != claim.fingerprint:
        raise claims.taken(output, is_finished=False)
    files = sorted((own.file for own in commit.files), key=lambda file: file.path)
    if strays := data_files(output).keys() - {file.path for file in files}:
        raise _foreign(f"{output}/{min(strays)}")

    starts = range(0, len(commit.files), _TASK_FILES)
    jobs = [(output, commit.files[n : n + _TASK_FILES]) for n in starts]
    if stage.fold("place", _place, jobs, _total):
        if not store.stat(f"{output}/{SUCCESS}"):
            # No driver can complete this commit, so it makes way for a new one.
            store.remove([f"{output}/{path}" for path in (REPORT, *(f.path for f in files))])
            store.remove([f"{output}/{_COMMIT}"])
        raise LostFileError(f"Files in {output}/{PENDING} have gone.")

    data = commit.report.encode()
    _put(f"{output}/{REPORT}", data)
    files.append(written(REPORT, data))
    success = Success(
        format_version=FORMAT_VERSION,
        command=claim.command,
        fingerprint=commit.fingerprint,
        files=files,
    )
    store.create(f"{output}/{SUCCESS}", success.model_dump_json(indent=2).encode() + b"\n")
    return REPORTS[claim.command].model_validate_json(data)


def tidy(output: str) -> None:
    """After `_SUCCESS`: remove what was staged, and what a killed writer left half done."""
    store.in_threads(store.remove_own, [f"{output}/{name}" for name in (PENDING, *FOLDERS)])


def withdraw(output: str, settings: dict[str, Any]) -> bool:
    """Remove the claim and the commit of a job that may place no file. Returns whether it did."""
    held = claims.read(Claim, f"{output}/{CLAIM}")
    if (held and held.settings != settings) or data_files(output):
        return False
    store.remove_own(f"{output}/{PENDING}")
    store.remove([f"{output}/{CLAIM}"])
    store.remove_if_empty(output)
    return True


def release(output: str, claim: Claim | None) -> bool:
    """Take back this driver's claim, if it has one. Returns whether the output is then free."""
    held = claims.read(Claim, f"{output}/{CLAIM}")
    is_anothers = held and held.token != (claim and claim.token)
    if is_anothers or find(output) or store.stat(f"{output}/{SUCCESS}"):
        return False
    store.remove_own(f"{output}/{PENDING}")
    store.remove([f"{output}/{CLAIM}"] * bool(held))
    return True
