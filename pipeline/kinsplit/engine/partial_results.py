"""The results within a tree reduction. Large ones wait in the scratch, not in a worker's memory."""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

from kinsplit.core.errors import LostFileError
from kinsplit.storage import scratch
from kinsplit.storage.scratch import PASSING
from kinsplit.storage.store import MARK

#: A worker holds results up to the first size, and combines what it has loaded from the second on.
#: They are fixed, since the order of combining can change the last digits of a sum.
_MAX_HELD_BYTES, _MAX_LOADED_BYTES = 2**20, 2**24


class PartialResult(NamedTuple):
    size: int
    #: Its pickle or, if that is stored at `url`, the pickle's checksum.
    data: bytes
    url: str | None = None

    def load(self) -> Any:
        if self.url is None:
            return pickle.loads(self.data)
        # Others may write to the scratch. The checksum has not been there.
        if hashlib.sha256(stored := scratch.read(self.url)).digest() != self.data:
            raise LostFileError(f"{self.url} is damaged.", self.url)
        return pickle.loads(stored)


def of(folder: str, function: Callable[..., Any], *arguments: Any) -> PartialResult:
    """Call the function, and store its result if that is large and there is a `folder`."""
    data = pickle.dumps(function(*arguments), pickle.HIGHEST_PROTOCOL)
    if len(data) <= _MAX_HELD_BYTES or not folder:
        return PartialResult(len(data), data)
    name = uuid.uuid4().hex
    scratch.write(url := f"{folder}/{name[:2]}/{MARK}result-{name}{PASSING}", data)
    return PartialResult(len(data), hashlib.sha256(data).digest(), url)


def combined(
    folder: str, combine: Callable[[list[Any]], Any], parts: list[PartialResult]
) -> PartialResult:
    """Combine results in order. `combine` must take its own result as a part."""
    loaded, size = list[Any](), 0
    for part in parts:
        if size >= _MAX_LOADED_BYTES and len(loaded) > 1:
            loaded, size = [combine(loaded)], 0
        loaded.append(part.load())
        size += part.size
    return of(folder, combine, loaded)
