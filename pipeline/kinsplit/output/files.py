"""The files of an output, and their staged copies."""

import hashlib

from pydantic import BaseModel

from kinsplit.errors import LostFileError
from kinsplit.reading.folders import FOLDERS
from kinsplit.runtime import store
from kinsplit.runtime.store import File
from kinsplit.runtime.tasks import Task

CLAIM, SUCCESS, PENDING = "_CLAIM", "_SUCCESS", "_pending"
REPORT, PAGE = "report.json", "report.html"
#: In the root of a series: the folder of its log, and the file that names its current split.
SERIES_LOG, LATEST = "_series", "latest.json"


class Written(BaseModel, frozen=True):
    """A file of the output, by its path below the folder."""

    path: str
    size: int
    sha256: str

    def is_content(self, data: bytes | None) -> bool:
        return data is not None and written(self.path, data) == self


def written(path: str, data: bytes) -> Written:
    return Written(path=path, size=len(data), sha256=hashlib.sha256(data).hexdigest())


class Success(BaseModel):
    format_version: int
    command: str = "run"
    fingerprint: str
    files: list[Written]


class Staged(BaseModel, frozen=True):
    """A file that waits in `_pending` until its run has passed every check."""

    source: str
    file: Written

    def url(self, output: str) -> str:
        return f"{output}/{PENDING}/{self.source}"

    def read(self, output: str) -> bytes:
        data = store.read(self.url(output), lambda own: len(own) == self.file.size)
        if not self.file.is_content(data):
            raise LostFileError(f"{self.url(output)} is damaged.")
        return data


def stage_file(task: Task, output: str, path: str, data: bytes) -> Staged:
    """Stage the file that is to lie at `path`, under a name that no other attempt uses."""
    name = f"{task.prefix.rpartition('/')[2]}.{path.replace('/', '-')}"
    staged = Staged(source=name, file=written(path, data))
    store.write(staged.url(output), data)
    return staged


def data_files(output: str) -> dict[str, File]:
    """What a reader of the folders would open, by path."""
    folders = store.in_threads(store.files_under, [f"{output}/{name}" for name in FOLDERS])
    found = {file.url.removeprefix(f"{output}/"): file for own in folders for file in own}
    return {path: file for path, file in found.items() if "/." not in path and "/_" not in path}
