"""The vault: the labels and places that the output lacks, in a folder for each fingerprint."""

import hashlib
from collections.abc import Sequence

from kinsplit.errors import SettingsError
from kinsplit.output import claim
from kinsplit.output.files import SUCCESS, Success, Written, written
from kinsplit.output.manifest import Private
from kinsplit.report import FORMAT_VERSION
from kinsplit.runtime import store
from kinsplit.runtime.tasks import Stage, Task


def folder(vault: str, fingerprint: str) -> str:
    """So one vault serves a whole chain of splits."""
    return f"{vault}/{fingerprint}"


def write(stage: Stage, vault: str, fingerprint: str, private: Sequence[Private]) -> int:
    """Its checksums stay with it: those of a few labels could be guessed. Returns its files.

    Every attempt at one job hides the same rows, but may find other links. The first to finish
    lists its own.
    """
    url = folder(vault, fingerprint)
    if store.stat(f"{url}/{SUCCESS}"):
        private = [file for file in private if "/" not in file.path]
    files = stage.map("vault", _write, [(url, file) for file in private])
    success = Success(
        format_version=FORMAT_VERSION, command="vault", fingerprint=fingerprint, files=files
    )
    held = store.create(f"{url}/{SUCCESS}", success.model_dump_json(indent=2).encode())
    if _manifests(claim.parse(Success, url, held).files) != _manifests(files):
        raise _taken(url)
    return len(files)


def _manifests(files: Sequence[Written]) -> list[Written]:
    return [file for file in files if "/" not in file.path]


def _write(task: Task, url: str, file: Private) -> Written:
    data = file.read()
    path = file.path.replace("/part-", f"/part-{hashlib.sha256(data).hexdigest()[:16]}-")
    store.create(f"{url}/{path}", data)
    if store.read(f"{url}/{path}") != data:
        raise _taken(url)
    return written(path, data)


def _taken(url: str) -> SettingsError:
    return SettingsError(
        f"{url} holds other labels: those of another release's split, of shards that have changed "
        "unseen, or damaged ones. Choose another --vault."
    )
