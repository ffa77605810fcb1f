"""Exports that are lists of keys: DataComp's uids, and WebDataset's keys for each shard."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from kinsplit.core.arrays import run_starts
from kinsplit.core.errors import InputError
from kinsplit.tables.columns import sql, values
from kinsplit.tables.formats import file_types

#: The high half of a uid, then the low one.
UID = np.dtype("u8,u8")
_SORT_BYTES = 2**29
_KEYS = pa.schema({"split": pa.string(), "list": pa.large_string(), "key": pa.large_binary()})
#: In place of the shard of a row whose place a vault hides.
_HIDDEN = ""
#: For each set, tables of `shard`, `row` and the key.
Keyed = Mapping[str, Iterable[pa.Table]]
#: Gives the list that each row of such a table goes to, and its key.
_KeyReader = Callable[[pa.Table], tuple[pa.Array, pa.Array]]


def _checked(table: pa.Table, keys: pa.Array, pattern: str, what: str) -> pa.Array:
    fits = pc.match_substring_regex(keys, pattern).fill_null(False)
    if (n := pc.index(fits, False).as_py()) >= 0:
        value = values.shown(keys[n].as_py() or b"")[:60]
        raise InputError(
            f"{table['shard'][n]}, row {table['row'][n]}: {value!r} is not {what}. Name the column "
            "that holds those with --key."
        )
    return keys


def _uids(table: pa.Table) -> tuple[pa.Array, pa.Array]:
    cells = values.plain(table.columns[-1].combine_chunks())
    keys = values.as_bytes(values.as_hex(cells) if cells.type == pa.binary(16) else cells)
    keys = _checked(table, keys, "^[0-9a-fA-F]{32}$", "a uid of 32 hex digits")
    return pa.repeat("", len(keys)), pc.ascii_lower(keys.cast(pa.large_string()))


def _sample_keys(table: pa.Table) -> tuple[pa.Array, pa.Array]:
    keys = values.as_bytes(table.columns[-1].combine_chunks())
    # WebDataset ends a key at the first dot of the file's name.
    keys = pc.replace_substring_regex(keys, r"\.[^/]*$", "", max_replacements=1)
    keys = _checked(table, keys, r"^[^\n\r]+$", "a key on one line")
    return table["shard"].fill_null(_HIDDEN), keys


@contextmanager
def _gathered(
    folder: Path, sets: Keyed, read_keys: _KeyReader, hint: str, unique_by: str = "key"
) -> Iterator[Callable[[str], duckdb.DuckDBPyRelation]]:
    """Check that no key is in two sets, and yield a function from a set to its keys.

    DuckDB works on disk if the keys do not fit in memory.
    """
    path = folder / "keys.parquet"
    with pq.ParquetWriter(path, _KEYS) as writer:
        for name, tables in sets.items():
            for table in filter(len, tables):
                columns = [pa.repeat(name, len(table)), *read_keys(table)]
                writer.write_table(pa.table(columns, _KEYS.names).cast(_KEYS))
    config = sql.CONFIG | {"temp_directory": f"{path}.tmp", "memory_limit": f"{_SORT_BYTES}B"}
    with duckdb.connect(config=config) as database, path.open("rb") as file:

        def read() -> duckdb.DuckDBPyRelation:
            batches = pq.ParquetFile(file).iter_batches()
            return database.from_arrow(pa.RecordBatchReader.from_batches(_KEYS, batches))

        ends = read().aggregate("key, min(split) AS a, max(split) AS b", unique_by)
        for key, one, other in ends.filter("a <> b").limit(1).fetchall():
            raise InputError(
                f"The key {values.shown(key)[:60]!r} is in both {one} and {other}, so the export "
                f"would leak.{hint} Name a column of unique keys with --key."
            )
        yield lambda name: read().filter(f"split = {sql.literal(name)}")
    path.unlink()


def write_uids(folder: Path, sets: Keyed, rows: Mapping[str, int]) -> None:
    """Write each set's uids, sorted, as `SET.npy` of type `UID`. `rows` has each set's size.

    Raises `InputError` if a key is not a uid, or is in two sets.
    """
    halves = ", ".join(f"('0x' || substr(decode(key), {n}, 16))::UBIGINT" for n in (1, 17))
    with _gathered(folder, sets, _uids, "") as keys_of:
        for name in sets:
            header = {"descr": UID.descr, "fortran_order": False, "shape": (rows[name],)}
            with (folder / f"{name}.npy").open("wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                for batch in keys_of(name).project(halves).order("1, 2").to_arrow_reader():
                    file.write(np.column_stack([c.to_numpy() for c in batch.columns]).tobytes())


def write_key_lists(folder: Path, sets: Keyed, shards: Iterable[str], *, hides_test: bool) -> None:
    """Write a list of keys for each shard in each set, such as `train/00042.txt` for `00042.tar`.

    A test set whose places are hidden has one list for all shards, `keys.txt`. Raises `InputError`
    if a key would put a sample in two sets.
    """
    lists = {s: posixpath.normpath(f"/{file_types.stem(s)}.txt").lstrip("/") for s in shards}
    if len({*lists.values()}) < len(lists):
        raise InputError("Two shards differ only in the ending of their names. Rename one.")
    hint = " WebDataset ends a key at the first dot of its file name."
    unique_by = "key" if hides_test else "list, key"
    with _gathered(folder, sets, _sample_keys, hint, unique_by) as keys_of:
        for name in sets:
            names = {_HIDDEN: "keys.txt"} if hides_test and name == "test" else lists
            for path in (folder / name / file for file in names.values()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
            for batch in filter(len, keys_of(name).to_arrow_reader(2**16)):
                starts = run_starts(batch["list"].dictionary_encode().indices.to_numpy()).tolist()
                for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
                    with (folder / name / names[batch["list"][start].as_py()]).open("ab") as file:
                        file.write(b"\n".join(batch["key"][start:stop].to_pylist()) + b"\n")
