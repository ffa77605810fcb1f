"""The files of an output, and their staged copies."""

import hashlib

from pydantic import BaseModel

from kinsplit.core.errors import LostFileError
from kinsplit.engine import Task
from kinsplit.storage import store
from kinsplit.storage.store import File
from kinsplit.tables.folders import FOLDERS

CLAIM, SUCCESS, PENDING = "_CLAIM", "_SUCCESS", "_pending"
REPORT, PAGE = "report.json", "report.html"
#: In the root of a series: the folder of its log, and the file that names its current split.
SERIES_LOG, LATEST = "_series", "latest.json"


class OutputFile(BaseModel, frozen=True):
    """A file of the output, by its path below the folder."""

    path: str
    size: int
    sha256: str

    def is_content(self, data: bytes | None) -> bool:
        """Return whether the bytes have this file's size and checksum."""
        return data is not None and describe_file(self.path, data) == self


def describe_file(path: str, data: bytes) -> OutputFile:
    """Return the entry in `_SUCCESS` for a file with these bytes. It writes nothing."""
    return OutputFile(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())


class Success(BaseModel):
    """The content of `_SUCCESS`, which marks an output as finished and lists its files."""

    format_version: int
    command: str = "run"
    fingerprint: str
    files: list[OutputFile]


class StagedFile(BaseModel, frozen=True):
    """A file that waits in `_pending` until its run has passed every check."""

    source: str
    file: OutputFile

    def url(self, output: str) -> str:
        return f"{output}/{PENDING}/{self.source}"

    def read(self, output: str) -> bytes:
        """Return the staged bytes. Raises `LostFileError` if they are not as they were written."""
        data = store.read(self.url(output), lambda data: len(data) == self.file.size)
        if not self.file.is_content(data):
            raise LostFileError(f"{self.url(output)} is damaged.")
        return data


def stage_file(task: Task, output: str, path: str, data: bytes) -> StagedFile:
    """Stage the file that is to lie at `path`, under a name that no other attempt uses."""
    name = f"{task.prefix.rpartition('/')[2]}.{path.replace('/', '-')}"
    staged = StagedFile(source=name, file=describe_file(path, data))
    store.write(staged.url(output), data)
    return staged


def data_files(output: str) -> dict[str, File]:
    """List the files that a reader of the data folders would open, by path below the output.

    Readers of Parquet skip names that begin with a dot or an underscore, and so does this.
    """
    folders = store.in_threads(store.files_under, [f"{output}/{name}" for name in FOLDERS])
    found = {file.url.removeprefix(f"{output}/"): file for files in folders for file in files}
    return {path: file for path, file in found.items() if "/." not in path and "/_" not in path}
