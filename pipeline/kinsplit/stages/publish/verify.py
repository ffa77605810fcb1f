"""Checking a finished output against the checksums in its `_SUCCESS`."""

from pydantic import BaseModel, ValidationError

from kinsplit.core.errors import InputError
from kinsplit.results.report import FORMAT_VERSION
from kinsplit.stages.publish.output_files import (
    CLAIM,
    PAGE,
    REPORT,
    SUCCESS,
    OutputFile,
    Success,
    data_files,
)
from kinsplit.storage import store

_SHOWN = 10


class _Versioned(BaseModel):
    format_version: int


class _Fingerprinted(BaseModel):
    fingerprint: str


def read_success(output: str) -> Success:
    """Read an output's `_SUCCESS`. Raises `InputError` if it is missing, damaged or too new."""
    url = f"{output}/{SUCCESS}"
    if (data := store.read_if_present(url)) is None:
        state = "is not finished" if store.stat(f"{output}/{CLAIM}") else "is not a split"
        raise InputError(f"{output} {state}: it has no {SUCCESS}.")
    try:
        if (version := _Versioned.model_validate_json(data).format_version) > FORMAT_VERSION:
            raise InputError(f"{output} has format version {version}. Upgrade kinsplit to read it.")
        success = Success.model_validate_json(data)
    except ValidationError:
        raise InputError(f"{url} is damaged, or was not written by kinsplit.") from None
    if REPORT not in {file.path for file in success.files}:
        raise InputError(f"{url} is damaged: it does not list {REPORT}.")
    return success


def read_split(output: str) -> Success:
    """As `read_success`, but also raises `InputError` unless `kinsplit run` wrote the output."""
    if (success := read_success(output)).command != "run":
        raise InputError(f"{output} is not a split: `kinsplit {success.command}` wrote it.")
    return success


def verify(output: str) -> Success:
    """Read every file of a finished output, and return its `_SUCCESS`.

    Raises `InputError` unless each listed file has its size and checksum, the report has the same
    fingerprint, and no other file lies among them.
    """
    success, present = read_success(output), data_files(output)
    present |= {name: file for name in (REPORT, PAGE) if (file := store.stat(f"{output}/{name}"))}

    def fault(listed: OutputFile) -> str | None:
        # Only what was found in the folder is read, whatever the list names.
        if (file := present.get(listed.path)) is None:
            return f"{listed.path} is missing"
        if file.size != listed.size:
            return f"{listed.path} has {file.size:,} bytes, not {listed.size:,}"
        data = store.read(file.url, lambda data: len(data) == listed.size)
        if not listed.is_content(data):
            return f"{listed.path} has another checksum"
        report = _Fingerprinted.model_validate_json(data) if listed.path == REPORT else None
        if report and report.fingerprint != success.fingerprint:
            return f"{SUCCESS} has another fingerprint than {REPORT}"
        return None

    faults = list(filter(None, store.in_threads(fault, success.files, 8)))
    strays = sorted(present.keys() - {file.path for file in success.files})
    faults += [f"{path} is not in {SUCCESS}" for path in strays]
    if len(faults) > _SHOWN:
        faults[_SHOWN:] = [f"and {len(faults) - _SHOWN:,} more"]
    if faults:
        raise InputError("\n  ".join([f"{output} is not as it was written:", *faults]))
    return success
