"""Exports that are lists of keys: DataComp's uids, and WebDataset's keys for each shard."""

import posixpath
from collections.abc import Iterable, Iterator
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kinsplit.arrays import run_starts
from kinsplit.errors import InputError
from kinsplit.reading import formats, sql, values

#: The high half of a uid, then the low one.
UID = np.dtype("u8,u8")
_SORT_BYTES = 2**29


def _keys(table: pa.Table, pattern: str, what: str) -> pa.Array:
    """The last column, as text."""
    keys = values.as_bytes(table.columns[-1].combine_chunks())
    if (
        n := pc.index(pc.match_substring_regex(keys, pattern).fill_null(False), False).as_py()
    ) >= 0:
        value = values.shown(keys[n].as_py() or b"")[:60]
        raise InputError(
            f"{table['shard'][n]}, row {table['row'][n]}: {value!r} is not {what}. Name the column "
            "that holds those with --key."
        )
    return keys


def write_uids(path: Path, rows: int, tables: Iterable[pa.Table]) -> None:
    """One sorted array. DuckDB sorts it, on disk if need be."""
    unsorted, schema = (
        path.with_suffix(".unsorted"),
        pa.schema(dict.fromkeys(UID.names or (), pa.uint64())),
    )
    with pq.ParquetWriter(unsorted, schema, compression="none") as writer:
        for table in filter(len, tables):
            text = {
                "v": _keys(table, "^[0-9a-fA-F]{32}$", "a uid of 32 hex digits").cast(
                    pa.large_string()
                )
            }
            halves = [sql.evaluate(f"('0x' || substr(v, {n}, 16))::UBIGINT", text) for n in (1, 17)]
            writer.write_table(pa.table(halves, schema=schema))
    config = sql.CONFIG | {"temp_directory": f"{unsorted}.tmp", "memory_limit": f"{_SORT_BYTES}B"}
    header = {"descr": UID.descr, "fortran_order": False, "shape": (rows,)}
    with (
        duckdb.connect(config=config) as database,
        path.open("wb") as file,
        unsorted.open("rb") as source,
    ):
        np.lib.format.write_array_header_1_0(file, header)
        read = pa.RecordBatchReader.from_batches(schema, pq.ParquetFile(source).iter_batches())
        for batch in database.from_arrow(read).order("f0, f1").to_arrow_reader():
            file.write(np.stack([own.to_numpy() for own in batch.columns], axis=1).tobytes())
    unsorted.unlink()


def list_names(shards: Iterable[str]) -> dict[str, str]:
    """Each shard's list has its name, so `00042.parquet` and `00042.tar` have `00042.txt`."""
    names = {own: posixpath.normpath(f"/{formats.stem(own)}.txt")[1:].lstrip("/") for own in shards}
    if len({*names.values()}) < len(names):
        raise InputError("Two shards have one name but for their endings. Rename one.")
    return names


def write_key_lists(folder: Path, names: dict[str, str], tables: Iterator[pa.Table]) -> None:
    """A shard without rows in the set gets an empty list."""
    for name in names.values():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    for table in filter(len, tables):
        keys = _keys(table, r"^[^\n\r]+$", "a key on one line")
        # WebDataset ends a key at the first dot of the file's name.
        lines = pc.replace_substring_regex(keys, r"(\.[^/]*)?$", "\n", max_replacements=1)
        shards = table["shard"].combine_chunks().dictionary_encode()
        starts = run_starts(shards.indices.to_numpy()).tolist()
        for start, stop in zip(starts, [*starts[1:], len(table)], strict=True):
            with (folder / names[shards[start].as_py()]).open("ab") as file:
                file.writelines(lines[start:stop].to_pylist())
