"""The vault: the labels and places that the output lacks, in a folder for each fingerprint."""

import hashlib
from collections.abc import Sequence

from kinsplit.core.errors import SettingsError
from kinsplit.engine import Executor, Task, stage
from kinsplit.features.history.history_files import FinishedFile
from kinsplit.results.report import FORMAT_VERSION
from kinsplit.stages.publish import claim
from kinsplit.stages.publish.manifest import PrivateFile
from kinsplit.stages.publish.output_files import SUCCESS, OutputFile, Success, describe_file
from kinsplit.storage import store


def folder(vault: str, fingerprint: str) -> str:
    """Return a split's folder in a vault. Each has its own, so one vault serves a whole chain."""
    return f"{vault}/{fingerprint}"


def files_in(folder: str) -> list[FinishedFile] | None:
    """Return the files in a split's `folder`, or None if no run has finished writing it."""
    success = claim.read(Success, f"{folder}/{SUCCESS}")
    return [FinishedFile(folder, file) for file in success.files] if success else None


@stage("publish")
def write_vault(
    executor: Executor, vault: str, fingerprint: str, private: Sequence[PrivateFile]
) -> int:
    """Write the private files to the split's folder in the vault, and return their number.

    Their checksums stay in the vault, because a few labels could be guessed from a checksum. Every
    attempt at one job hides the same rows, but may find other links. The vault lists those of the
    first attempt to finish. Raises `SettingsError` if the folder holds other labels.
    """
    url = folder(vault, fingerprint)
    if store.stat(f"{url}/{SUCCESS}"):
        private = [file for file in private if "/" not in file.path]
    files = executor.map("vault", _write, [(url, file) for file in private])
    success = Success(
        format_version=FORMAT_VERSION, command="vault", fingerprint=fingerprint, files=files
    )
    held = store.create(f"{url}/{SUCCESS}", success.model_dump_json(indent=2).encode())
    if _manifests(claim.parse(Success, url, held).files) != _manifests(files):
        raise _taken(url)
    return len(files)


def _manifests(files: Sequence[OutputFile]) -> list[OutputFile]:
    return [file for file in files if "/" not in file.path]


def _write(task: Task, url: str, file: PrivateFile) -> OutputFile:
    data = file.read()
    path = file.path.replace("/part-", f"/part-{hashlib.sha256(data).hexdigest()[:16]}-")
    store.create(f"{url}/{path}", data)
    if store.read(f"{url}/{path}") != data:
        raise _taken(url)
    return describe_file(path, data)


def _taken(url: str) -> SettingsError:
    return SettingsError(
        f"{url} holds other labels. They are damaged, or come from another release, or from shards "
        "that changed without notice. Choose another --vault."
    )
