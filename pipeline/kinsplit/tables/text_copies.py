"""Text shards, which can be read only from their start, and do not say how many rows they have.

The plan guesses from the first lines of a few. The text stage then reads each once, and copies
the job's columns into Parquet files in the work folder. It does the same for a Parquet shard whose
row groups are so large that each of many partitions would have to read most of one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core.errors import InputError
from kinsplit.core.spelling import folded
from kinsplit.engine.executor import Executor, Task
from kinsplit.storage.store import File
from kinsplit.tables.columns import numerals
from kinsplit.tables.columns.numerals import InferredType
from kinsplit.tables.formats import delimited, file_types, json_lines, parquet, text
from kinsplit.tables.formats.file_types import Format
from kinsplit.tables.formats.parquet import Batch
from kinsplit.tables.formats.text import Chunk, Lines

T = TypeVar("T")

_SAMPLED_CHUNKS = 4
_SAMPLED_ROWS = 1024
_COPY_BYTES = 2**25


class Request(NamedTuple):
    """What to read of text shards, and in which encoding."""

    encoding: str
    #: Every name that the job may mean a column by, and the values that mean empty in it.
    missing: dict[str, list[str]]


class Contents(NamedTuple):
    """What reading a text shard showed."""

    #: The first row of each copy, then the number of rows.
    cuts: list[int]
    header: list[str]
    types: dict[str, InferredType]
    copies: list[str]
    #: The mean size of each wanted column's values.
    row_bytes: dict[str, int]


class Guess(NamedTuple):
    """What the start of a text shard suggests. `is_whole` says that it was read to its end."""

    contents: Contents
    sample: Batch | None
    is_whole: bool


@dataclass
class _Survey:
    request: Request
    rows: int = 0
    header: list[str] = field(default_factory=list)
    forms: dict[str, dict[str, str]] = field(default_factory=dict)
    sizes: Counter[str] = field(default_factory=Counter)
    backslashes: dict[str, Literal["as escapes", "as text"]] = field(default_factory=dict)

    def add(self, url: str, chunk: Chunk) -> None:
        self.rows += chunk.rows
        if file_types.of(url) is Format.JSON_LINES:
            self.header = list({folded(key): key for key in self.header + chunk.header}.values())
            text.check_width(url, len(self.header))
        else:
            self.header = chunk.header
        for name, cells in chunk.columns.items():
            self.sizes[name] += cells.nbytes
            found = self.forms.get(name, {}) | ({"nested": ""} if name in chunk.nested else {})
            self.forms[name] = numerals.with_forms(found, cells, self.request.missing[name])
            if chunk.has_escapes is not None and pc.any(pc.match_substring(cells, "\\")).as_py():
                self.backslashes[name] = "as escapes" if chunk.has_escapes else "as text"

    def contents(self, cuts: list[int], copies: list[str]) -> Contents:
        types = {
            name: numerals.infer_type(found)._replace(backslashes=self.backslashes.get(name, ""))
            for name, found in self.forms.items()
        }
        sizes = {name: size // max(1, self.rows) for name, size in self.sizes.items()}
        return Contents(cuts, self.header, types, copies, sizes)


def _through(url: str, request: Request, use: Callable[[Lines, Iterator[Chunk]], T]) -> T:
    first: InputError | None = None
    names = list(request.missing)
    for attempt in range(delimited.ATTEMPTS):
        try:
            with text.opened(url, request.encoding) as lines:
                if file_types.of(url) is Format.JSON_LINES:
                    return use(lines, json_lines.read(lines, names))
                return use(lines, delimited.read(lines, names, attempt))
        except InputError as error:
            if not (first or isinstance(error, delimited.OtherQuotingError)):
                raise
            first = first or error
    raise InputError(str(first))


def guess(file: File, request: Request) -> Guess:
    """Read the start of a text shard, and estimate its rows from its size."""

    def use(lines: Lines, chunks: Iterator[Chunk]) -> Guess:
        seen, sample = _Survey(request), None
        for chunk in islice(chunks, _SAMPLED_CHUNKS):
            seen.add(file.url, chunk)
            first = {name: cells[:_SAMPLED_ROWS] for name, cells in chunk.columns.items()}
            sample = sample or Batch(min(chunk.rows, _SAMPLED_ROWS), first)
        share = max(1, lines.stored_bytes) / max(1, file.size)
        is_whole = not lines.read(0)
        rows = seen.rows if is_whole else max(1, round(seen.rows / share))
        return Guess(seen.contents([0, rows], []), sample, is_whole)

    return _through(file.url, request, use)


def copy_all(executor: Executor, urls: Sequence[str], request: Request) -> list[Contents]:
    """Copy the requested columns of each shard into Parquet files, in one task each."""
    return executor.map("copy", _copy, [(url, request) for url in urls])


def _copy(task: Task, url: str, request: Request) -> Contents:
    return (_copy_text if file_types.is_text(url) else _copy_parquet)(task, url, request)


def _copy_parquet(task: Task, url: str, request: Request) -> Contents:
    cuts, copies, rows = [0], list[str](), parquet.read_footer(url).bounds[-1]
    for count, columns in parquet.read_batches(url, [*request.missing], 0, rows, rows, {}):
        cuts.append(cuts[-1] + count)
        copies.append(task.url(f"{len(copies)}.parquet"))
        distinct = {folded(name): (name, cells) for name, cells in columns.items()}
        parquet.write(copies[-1], dict(distinct.values()))
    return Contents(cuts, [], {}, copies, {})


def _copy_text(task: Task, url: str, request: Request) -> Contents:
    def use(_: Lines, chunks: Iterator[Chunk]) -> Contents:
        seen, cuts, copies = _Survey(request), [0], list[str]()
        held, size = list[Chunk](), 0

        def write() -> None:
            names = {name: None for chunk in held for name in chunk.columns}
            empty = [(chunk, pa.nulls(chunk.rows, pa.string())) for chunk in held]
            parts = {name: [c.columns.get(name, nulls) for c, nulls in empty] for name in names}
            # A file without columns would have no rows.
            parts[""] = [nulls for _, nulls in empty]
            cuts.append(seen.rows)
            copies.append(task.url(f"{len(copies)}.parquet"))
            parquet.write(copies[-1], {name: pa.chunked_array(p) for name, p in parts.items()})

        for chunk in filter(lambda chunk: chunk.rows, chunks):
            seen.add(url, chunk)
            held.append(chunk)
            size += chunk.rows + sum(cells.nbytes for cells in chunk.columns.values())
            if size >= min(_COPY_BYTES, task.budget.task_bytes):
                write()
                held, size = [], 0
        if held:
            write()
        return seen.contents(cuts, copies)

    return _through(url, request, use)
