"""Parquet shards: their footers, and ranges of their rows in batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from kinsplit.errors import InputError
from kinsplit.runtime import store

_BUFFER_BYTES = 4 * 2**20


class Footer(NamedTuple):
    schema: pa.Schema
    #: The first row of each row group, then the number of rows.
    bounds: list[int]


@contextmanager
def _open(url: str) -> Iterator[pq.ParquetFile]:
    with store.opened(url) as file:
        try:
            yield pq.ParquetFile(
                file,
                buffer_size=_BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",
                page_checksum_verification=True,
            )
        except (pa.ArrowException, OSError) as error:
            # Arrow reports damaged pages as a bare OSError. The system's own have a number.
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(
                f"{url} is not a readable Parquet file ({cause}). Replace it or leave it out."
            ) from None


def _bounds(file: pq.ParquetFile) -> list[int]:
    bounds = [0]
    for group in range(file.num_row_groups):
        bounds.append(bounds[-1] + file.metadata.row_group(group).num_rows)
    return bounds


def read_footer(url: str) -> Footer:
    with _open(url) as file:
        return Footer(file.schema_arrow, _bounds(file))


def read_batches(
    url: str, columns: Sequence[str], start: int, stop: int, batch_rows: int = 65_536
) -> Iterator[pa.RecordBatch]:
    """Rows `start` to `stop` of the named columns."""
    with _open(url) as file:
        bounds = _bounds(file)
        groups = [
            n for n in range(file.num_row_groups) if bounds[n] < stop and bounds[n + 1] > start
        ]
        at = bounds[groups[0]] if groups else stop
        for batch in file.iter_batches(batch_rows, groups, list(columns), use_threads=False):
            if at + len(batch) > start:
                yield batch.slice(max(0, start - at), stop - max(start, at))
            at += len(batch)
            if at >= stop:
                return
    raise InputError(f"{url} has fewer rows than when the run began. Run again on stable input.")
