"""Checking a finished output against the checksums in its `_SUCCESS`."""

from pydantic import BaseModel, ValidationError

from kinsplit.errors import InputError
from kinsplit.output.files import CLAIM, PAGE, REPORT, SUCCESS, Success, Written, data_files
from kinsplit.report import FORMAT_VERSION
from kinsplit.runtime import store

_SHOWN = 10


class _Versioned(BaseModel):
    format_version: int


class _Fingerprinted(BaseModel):
    fingerprint: str


def read_success(output: str) -> Success:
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
    """As `read_success`, for an output that must hold manifests."""
    if (success := read_success(output)).command != "run":
        raise InputError(f"{output} is not a split: `kinsplit {success.command}` wrote it.")
    return success


def verify(output: str) -> Success:
    """Raises `InputError` unless every listed file is as written, and no other lies among them."""
    success, present = read_success(output), data_files(output)
    present |= {name: file for name in (REPORT, PAGE) if (file := store.stat(f"{output}/{name}"))}

    def fault(own: Written) -> str | None:
        # Only what was found in the folder is read, whatever the list names.
        if (file := present.get(own.path)) is None:
            return f"{own.path} is missing"
        if file.size != own.size:
            return f"{own.path} has {file.size:,} bytes, not {own.size:,}"
        data = store.read(file.url, lambda data: len(data) == own.size)
        if not own.is_content(data):
            return f"{own.path} has another checksum"
        is_report = own.path == REPORT
        if (
            is_report
            and _Fingerprinted.model_validate_json(data).fingerprint != success.fingerprint
        ):
            return f"{SUCCESS} has another fingerprint than {REPORT}"
        return None

    faults = list(filter(None, store.in_threads(fault, success.files, 8)))
    strays = sorted(present.keys() - {file.path for file in success.files})
    faults += [f"{path} is not in {SUCCESS}" for path in strays]
    if faults:
        more = [f"and {len(faults) - _SHOWN:,} more"] * (len(faults) > _SHOWN)
        raise InputError(
            "\n  ".join([f"{output} is not as it was written:", *faults[:_SHOWN], *more])
        )
    return success
