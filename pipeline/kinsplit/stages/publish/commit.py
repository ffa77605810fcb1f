"""Putting one checked result in place, however many drivers have one and whenever they die.

Two drivers of one job may find different links, so their files must not mix. Each stages its own
in `_pending`. The first to create the commit there decides which files the output gets, and any
driver can then copy them into place. No file in place is ever overwritten.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel

from kinsplit.core.errors import LostFileError, OutputTakenError
from kinsplit.engine import Executor
from kinsplit.results.inspection_reports import REPORTS
from kinsplit.results.report import FORMAT_VERSION, Findings
from kinsplit.stages.publish import claim as claims
from kinsplit.stages.publish.claim import Claim
from kinsplit.stages.publish.output_files import (
    CLAIM,
    PENDING,
    REPORT,
    SUCCESS,
    StagedFile,
    Success,
    data_files,
    describe_file,
)
from kinsplit.storage import store
from kinsplit.storage.store import MARK
from kinsplit.tables.folders import FOLDERS

_COMMIT = f"{PENDING}/{MARK}commit.json"
#: The files that one task copies. Small ones are many, and the largest hold a partition's rows.
_TASK_FILES = 8


class Commit(BaseModel):
    """One driver's checked result: its staged files and its report."""

    fingerprint: str
    files: list[StagedFile]
    #: The text of `report.json`.
    report: str


def find(output: str) -> Commit | None:
    """Return the commit that waits in the output, if there is one."""
    return claims.read(Commit, f"{output}/{_COMMIT}")


def propose(output: str, claim: Claim, report: Findings, files: list[StagedFile]) -> Commit:
    """Create the commit unless there is one, and return the one that stands.

    That may be another driver's. Raises `OutputTakenError` if another job has claimed the output.
    """
    # Another driver may have released the claim meanwhile.
    if claims.stake(output, claim).fingerprint != claim.fingerprint:
        raise claims.taken(output, is_finished=False)
    text = report.model_dump_json(indent=2) + "\n"
    commit = Commit(fingerprint=claim.fingerprint, files=files, report=text)
    return claims.create(f"{output}/{_COMMIT}", commit)


def _foreign(url: str) -> OutputTakenError:
    return OutputTakenError(f"{url} does not belong to the split. Move it, and run the job again.")


def _put(url: str, data: bytes) -> None:
    store.create(url, data)
    if store.read(url) != data:
        raise _foreign(url)


def _copy_files(output: str, files: Sequence[StagedFile]) -> int:
    """Copy staged files into place. Returns how many are lost: neither staged nor in place."""

    def copy(staged: StagedFile) -> bool:
        url = f"{output}/{staged.file.path}"
        try:
            held = store.create_copy(staged.url(output), url, data := staged.read(output))
        except (FileNotFoundError, LostFileError):
            return not staged.file.is_content(store.read_if_present(url))
        if held != data:
            raise _foreign(url)
        return False

    return sum(store.in_threads(copy, files))


def complete(executor: Executor, output: str, claim: Claim, commit: Commit) -> Findings:
    """Copy the commit's files into place, write the report and `_SUCCESS`, and return the report.

    Any number of drivers may do this at once. Raises `OutputTakenError` if the output has another
    job's commit or files. If a staged file has gone, it raises `LostFileError`, after it has
    removed the commit of an output that is not finished.
    """
    # A commit goes only after `_SUCCESS` is there, so whoever made a second one sees that.
    if report := claims.result(output, claim):
        return report
    if commit.fingerprint != claim.fingerprint:
        raise claims.taken(output, is_finished=False)
    files = sorted((staged.file for staged in commit.files), key=lambda file: file.path)
    if strays := data_files(output).keys() - {file.path for file in files}:
        raise _foreign(f"{output}/{min(strays)}")

    starts = range(0, len(commit.files), _TASK_FILES)
    jobs = [(output, commit.files[n : n + _TASK_FILES]) for n in starts]
    if executor.tree_reduce("place", _copy_files, jobs, lambda lost: sum(lost)):
        if not store.stat(f"{output}/{SUCCESS}"):
            # No driver can complete this commit, so it makes way for a new one.
            store.remove([f"{output}/{path}" for path in (REPORT, *(f.path for f in files))])
            store.remove([f"{output}/{_COMMIT}"])
        raise LostFileError(f"Files in {output}/{PENDING} have gone.")

    data = commit.report.encode()
    _put(f"{output}/{REPORT}", data)
    files.append(describe_file(REPORT, data))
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
    store.in_threads(store.remove_marked, [f"{output}/{name}" for name in (PENDING, *FOLDERS)])


def withdraw(output: str, settings: dict[str, Any]) -> bool:
    """Remove the claim and the commit of a job that may place no file. Returns whether it did."""
    stored = claims.read(Claim, f"{output}/{CLAIM}")
    if (stored and stored.settings != settings) or data_files(output):
        return False
    store.remove_marked(f"{output}/{PENDING}")
    store.remove([f"{output}/{CLAIM}"])
    store.remove_if_empty(output)
    return True


def release(output: str, claim: Claim | None) -> bool:
    """Remove this driver's claim and the staged files, and return whether the output is free.

    It removes nothing if the claim is another driver's, or if there is a commit or `_SUCCESS`.
    """
    stored = claims.read(Claim, f"{output}/{CLAIM}")
    is_foreign = stored and stored.token != (claim and claim.token)
    if is_foreign or find(output) or store.stat(f"{output}/{SUCCESS}"):
        return False
    store.remove_marked(f"{output}/{PENDING}")
    store.remove([f"{output}/{CLAIM}"] if stored else [])
    return True
