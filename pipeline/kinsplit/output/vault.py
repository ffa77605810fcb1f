"""The vault: the labels and weights that the output lacks, in a folder for each fingerprint."""

from collections.abc import Sequence

from kinsplit.assignment.rules import Assignment
from kinsplit.errors import OutputTakenError
from kinsplit.groups.members import Grouped
from kinsplit.output import manifest
from kinsplit.output.files import SUCCESS, Success, Written, written
from kinsplit.output.manifest import Extras
from kinsplit.report import FORMAT_VERSION
from kinsplit.runtime import store
from kinsplit.runtime.tasks import Stage, Task


def folder(vault: str, fingerprint: str) -> str:
    """So one vault serves a whole chain of splits."""
    return f"{vault}/{fingerprint}"


def write(
    stage: Stage,
    vault: str,
    fingerprint: str,
    blocks: Sequence[Grouped],
    assignment: Assignment,
    extras: Extras,
) -> int:
    """Its checksums stay with it: those of a few labels could be guessed. Returns its files."""
    url = folder(vault, fingerprint)
    found = stage.map("vault", _write, [(url, block, assignment, extras) for block in blocks])
    files = [file for file in found if file]
    success = Success(
        format_version=FORMAT_VERSION, command="vault", fingerprint=fingerprint, files=files
    )
    _put(f"{url}/{SUCCESS}", success.model_dump_json(indent=2).encode())
    return len(files)


def _write(
    task: Task, url: str, block: Grouped, assignment: Assignment, extras: Extras
) -> Written | None:
    table, _, is_hidden = manifest.rows_of(block, assignment, extras)
    if not is_hidden.any():
        return None
    path, data = (
        f"part-{block.source.block.number:05}.parquet",
        manifest.as_parquet(table.filter(is_hidden)),
    )
    _put(f"{url}/{path}", data)
    return written(path, data)


def _put(url: str, data: bytes) -> None:
    """Every attempt at one job writes the same bytes."""
    store.create(url, data)
    if store.read(url) != data:
        raise OutputTakenError(f"{url} is not this job's, or is damaged. Remove it, and run again.")
