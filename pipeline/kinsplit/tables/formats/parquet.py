"""Parquet files: their footers, and ranges of their rows in batches."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, pairwise
from typing import BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from kinsplit.core.spelling import matching
from kinsplit.storage import shard_file, store
from kinsplit.tables.formats import file_types
from kinsplit.tables.formats.file_types import MAX_NESTING

BATCH_ROWS = 65_536
#: The metadata of a field that Hugging Face calls a `ClassLabel`, or a list of them.
CLASS_LABEL = {b"feature": b"ClassLabel"}
_BUFFER_BYTES = 4 * 2**20
#: A batch's stored size. A column may hold whole images.
_BATCH_BYTES = 16 * 2**20


class Footer(NamedTuple):
    schema: pa.Schema
    #: The first row of each row group, then the number of rows.
    bounds: list[int]


class Batch(NamedTuple):
    """Some rows of a shard, with each column under the name that it was asked by."""

    rows: int
    columns: dict[str, pa.Array]


@contextmanager
def _open(url: str) -> Iterator[tuple[BinaryIO, pq.ParquetFile]]:
    with shard_file.opened(url) as raw, file_types.translate_damage(url):
        options = {"coerce_int96_timestamp_unit": "us", "page_checksum_verification": True}
        yield raw, pq.ParquetFile(raw, buffer_size=_BUFFER_BYTES, pre_buffer=False, **options)


def _bounds(file: pq.ParquetFile) -> list[int]:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return [0, *accumulate(group.num_rows for group in groups)]


def _schema(file: pq.ParquetFile) -> pa.Schema:
    """Spark's INT96 times are in UTC, and do not say so."""
    metadata, utc = file.metadata.metadata or {}, pa.timestamp("us", "UTC")
    int96 = {column.path for column in file.schema if column.physical_type == "INT96"}
    instants, labels = set() if b"ARROW:schema" in metadata else int96, _class_labels(metadata)
    return pa.schema(
        pa.field(f.name, utc if f.name in instants else f.type, metadata=labels.get(f.name))
        for f in file.schema_arrow
    )


def _class_labels(metadata: dict[bytes, bytes]) -> dict[str, dict[bytes, bytes]]:
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        features = json.loads(metadata[b"huggingface"])["info"]["features"].items()
        return {name: CLASS_LABEL for name, kind in features if '"ClassLabel"' in json.dumps(kind)}
    return {}


def _nesting(kind: pa.DataType) -> int:
    level, depth = [kind], 0
    while level := [outer.field(n).type for outer in level for n in range(outer.num_fields)]:
        depth += 1
    return depth


def read_footer(url: str) -> Footer:
    """Read a file's schema and row groups, or raise `InputError` if it is damaged."""
    with _open(url) as (_, file):
        schema, bounds = _schema(file), _bounds(file)
        if max(map(_nesting, schema.types), default=0) > MAX_NESTING:
            raise file_types.unreadable(url, f"it nests over {MAX_NESTING} levels, the limit")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        counts = ((g.num_rows, g.column(0).num_values) for g in groups if g.num_columns)
        if bounds[-1] != file.metadata.num_rows or not all(0 <= a <= b for a, b in counts):
            raise file_types.unreadable(url, "its footer claims other rows than it holds")
        return Footer(schema, bounds)


def _row_bytes(file: pq.ParquetFile, groups: Sequence[int], names: Sequence[str]) -> float:
    """The stored size of the named columns in a row, in the group whose rows are largest."""
    row_groups = map(file.metadata.row_group, groups)
    group = max(row_groups, key=lambda g: g.total_byte_size / max(1, g.num_rows))
    chunks = map(group.column, _leaves(file, names))
    return float(sum(chunk.total_uncompressed_size for chunk in chunks) / max(1, group.num_rows))


def _leaves(file: pq.ParquetFile, names: Sequence[str]) -> list[int]:
    """The stored columns that make up the named ones."""
    starts = tuple(f"{name}." for name in names)
    return [n for n, column in enumerate(file.schema) if f"{column.path}.".startswith(starts)]


def _byte_ranges(
    file: pq.ParquetFile, groups: Sequence[int], names: Sequence[str]
) -> Iterator[tuple[int, int]]:
    leaves = _leaves(file, names)
    for group in map(file.metadata.row_group, groups):
        for chunk in map(group.column, leaves):
            data_start = chunk.data_page_offset
            start = min(chunk.dictionary_page_offset or data_start, data_start)
            yield start, start + chunk.total_compressed_size


def read_batches(
    url: str, names: Sequence[str], start: int, stop: int, batch_rows: int
) -> Iterator[Batch]:
    """Yield rows `start` to `stop` of those of the named columns that the file has."""
    with _open(url) as (raw, file):
        schema, bounds = _schema(file), _bounds(file)
        fields = {name: schema.field(n) for name in names for n in matching(name, schema.names)}
        stored = list({field.name: None for field in fields.values()})
        groups = [n for n, (a, b) in enumerate(pairwise(bounds)) if a < stop and b > start]
        at = bounds[groups[0]] if groups else stop
        if groups:
            fitting = int(_BATCH_BYTES / (1 + _row_bytes(file, groups, stored)))
            batch_rows = max(1, min(batch_rows, fitting))
            shard_file.expect(raw, _byte_ranges(file, groups, stored))
        for batch in file.iter_batches(batch_rows, groups, stored, use_threads=False):
            first, end = max(start, at), min(stop, at + len(batch))
            if end > first:
                columns = {name: batch[f.name].cast(f.type) for name, f in fields.items()}
                yield Batch(end - first, {n: v[first - at : end - at] for n, v in columns.items()})
            at += len(batch)
            if at >= stop:
                return
    raise file_types.unreadable(url, "it holds fewer rows than its footer claimed")


def read_columns(url: str, names: Sequence[str]) -> pa.Table:
    """Read the named columns of a whole file."""
    with _open(url) as (raw, file):
        shard_file.expect(raw, _byte_ranges(file, range(file.num_row_groups), names))
        return file.read(names, use_threads=False)


def write(url: str, columns: dict[str, pa.ChunkedArray]) -> None:
    """Write columns as one Parquet file, with a row group for each batch."""
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=BATCH_ROWS, use_dictionary=False)
    store.write(url, memoryview(sink.getvalue()))
