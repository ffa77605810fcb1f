"""Remembering what has trained by its content: a byte code for each vector, even once it is gone.

Each output has new codes for the training rows of its corpus. When an id leaves the corpus or gets
another vector, its code moves to the *deleted* ones, which every later output carries along with
the coder that made it. It leaves them if the id returns with that vector.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import INDEX, Array, Codes, Mask, Records, find_hashes, first_equal, records
from kinsplit.assignment.rules import TRAIN
from kinsplit.groups.past import Memory
from kinsplit.incremental import ledger
from kinsplit.incremental.ledger import ENTRY, NO_DIGEST, Kept
from kinsplit.incremental.previous import Previous
from kinsplit.kernel.signatures import are_alike
from kinsplit.output import manifest
from kinsplit.output.files import Staged, Written, stage_file
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import BUCKET, Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal.deleted import Deleted, deleted_dtype, kept_length
from kinsplit.search.fit import Fit

#: A code to fetch. The bucket is its file.
WANTED = np.dtype(
    [("hash", np.uint64, 2), ("signature", np.uint64), ("row", np.uint32), BUCKET], align=True
)
#: The most bytes of codes in a file of deleted ones.
_FILE_BYTES = 2**24


class CodeFile(NamedTuple):
    file: Kept
    coder: int


class Ids(NamedTuple):
    """What decides whether a code stays, in buckets by the hash of the id."""

    #: The corpus's rows, as records of `dtype`, which has a `hash` and a `signature`.
    present: Delivered
    dtype: np.dtype[Any]
    #: `ENTRY` records of the ids that may have no code.
    forgotten: list[list[Parcel]]


class BlockCodes(NamedTuple):
    """A block's codes as the search stored them, and its rows that `--forget` lists."""

    fit: Fit
    coder: int
    width: int
    codes: list[Parcel]
    forgotten: list[Parcel]
    #: The number of its first file, and the rows that each covers.
    first_file: int
    file_rows: int


def files_per_block(block_rows: int, file_rows: int) -> int:
    return -(-block_rows // file_rows)


def coder_number(file: Written) -> int:
    """Coders are named for their content, so those of several chains never clash."""
    return int(file.sha256[:16], 16)


def code_files(split: Previous) -> list[CodeFile]:
    if not (files := split.under(ledger.CODES)):
        return []
    coder = coder_number(split.under(ledger.CODER)[0].file)
    return [CodeFile(file, coder) for file in files]


def lost_by(entries: Records, is_same: Mask) -> Records:
    """`WANTED` records for the entries with a code whose id no longer has that vector."""
    lost = entries.compress(entries["has_code"] & ~is_same)
    fields = {"row": lost["code_row"], "bucket": lost["code_file"]}
    return records(WANTED, hash=lost["hash"], signature=lost["signature"], **fields)


def collect(
    stage: Stage, previous: Previous, wanted: Iterable[list[Parcel]], ids: Ids, width: int
) -> Deleted:
    """The earlier outputs' deleted codes and those that are `wanted` of each of their files."""
    to = Exchange(deleted_dtype(width), len(ids.present), stage.budget.fan_out)
    files = zip(flatten(map(code_files, previous.splits)), wanted, strict=False)
    sent = stage.map("fetch-codes", _fetch, [(*job, to) for job in files if job[1]])
    sent += stage.map("offer-codes", _offer, [(f, to) for f in previous.in_all(ledger.DELETED)])
    buckets = zip(
        to.deliver(stage, "codes", flatten(sent)), ids.present, ids.forgotten, strict=True
    )
    jobs = ((*bucket, to.dtype, ids.dtype) for bucket in buckets if bucket[0])
    sifted = stage.map("sift-codes", _sift, jobs)
    coders = [*previous.in_all(ledger.CODER), *previous.in_all(ledger.OLD_CODERS)]
    by_number = {coder_number(coder.file): coder for coder in coders}
    used = sorted({*flatten(numbers for _, numbers in sifted)})
    urls = stage.map("coders", _copy_coder, [(by_number[number],) for number in used])
    return Deleted(flatten(codes for codes, _ in sifted), list(zip(used, urls, strict=True)))


def _as_column(codes: Codes) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(codes))
    return pa.Array.from_buffers(pa.binary(codes.shape[1]), len(codes), [None, data])


def _codes_in(table: pa.Table) -> Codes:
    column = table["code"].combine_chunks()
    length = column.type.byte_width
    data = np.frombuffer(column.buffers()[1], np.int8, len(column) * length, column.offset * length)
    return data.reshape(-1, length)


def _as_deleted(dtype: np.dtype[Any], rows: Records, codes: Codes, coder: Array | int) -> Records:
    """`rows` have the `hash` and the `signature` that go with each code."""
    result = records(dtype, hash=rows["hash"], signature=rows["signature"], coder=coder)
    result["code"][:, : codes.shape[1]] = codes
    return result


def _send_by_id(task: Task, deleted: Records, to: Exchange) -> list[Spill]:
    deleted["bucket"] = deleted["hash"][:, 0] % to.buckets
    return to.send(task.url("codes"), deleted)


def _fetch(task: Task, source: CodeFile, parcels: Sequence[Parcel], to: Exchange) -> list[Spill]:
    wanted = exchange.load(parcels, WANTED)
    codes = _codes_in(source.file.table()).take(wanted["row"], axis=0)
    return _send_by_id(task, _as_deleted(to.dtype, wanted, codes, source.coder), to)


def _offer(task: Task, file: Kept, to: Exchange) -> list[Spill]:
    table = file.table()
    fields = {name: table[name].to_numpy() for name in ("signature", "coder")}
    deleted = records(to.dtype, hash=ledger.hashes_in(table), code=_codes_in(table), **fields)
    return _send_by_id(task, deleted, to)


def _sift(
    task: Task,
    codes: Sequence[Parcel],
    rows: Sequence[Parcel],
    forgotten: Sequence[Parcel],
    code_dtype: np.dtype[Any],
    row_dtype: np.dtype[Any],
) -> tuple[list[Parcel], list[int]]:
    """Each code once, unless its id has that vector again, and the numbers of their coders."""
    deleted, present = exchange.load(codes, code_dtype), exchange.load(rows, row_dtype)
    is_kept = first_equal(deleted["signature"], *deleted["hash"].T) == np.arange(len(deleted))
    is_kept &= ~find_hashes(exchange.load(forgotten, ENTRY)["hash"], deleted["hash"])[1]
    index, is_there = find_hashes(present["hash"], deleted["hash"])
    is_back = are_alike(deleted["signature"][is_there], present["signature"][index[is_there]])
    is_kept[np.flatnonzero(is_there)[is_back]] = False
    deleted = deleted.compress(is_kept)
    return exchange.put(task.url("codes"), deleted), np.unique(deleted["coder"]).tolist()


def _copy_coder(task: Task, file: Kept) -> str:
    scratch.write(task.url("coder"), file.read())
    return task.url("coder")


def write_block(
    task: Task, output: str, block: BlockCodes, entries: Records, is_bad: Mask, is_hidden: Mask
) -> tuple[list[Staged], list[Parcel]]:
    """Stage the codes of a block's training rows, and note in its entries which have one.

    A hidden row that trained in an earlier run would show its place here, so its code is returned
    as a deleted one.
    """
    entries["memory"][exchange.load(block.forgotten, INDEX)] = Memory.FORGOTTEN
    is_forgotten = entries["memory"] == Memory.FORGOTTEN.value
    entries["digest"][is_forgotten], entries["signature"][is_forgotten] = NO_DIGEST, 0
    is_coded = (entries["used"] == TRAIN) & ~is_forgotten & ~is_bad
    entries["memory"][is_coded], entries["has_code"] = Memory.CODED, is_coded & ~is_hidden
    files, aside, dtype = [], [], deleted_dtype(block.width)
    for number, batch in enumerate(exchange.batches(block.codes, block.file_rows)):
        codes = exchange.load(batch, np.dtype([block.fit.field]))["code"]
        codes = codes[:, : kept_length(block.width)]
        rows = slice(number * block.file_rows, (number + 1) * block.file_rows)
        table = pa.table({"code": _as_column(codes[entries["has_code"][rows]])})
        path = f"{ledger.CODES}part-{block.first_file + number:05}.parquet"
        files.append(manifest.write_parquet(task, output, path, table))
        hidden = is_coded[rows] & is_hidden[rows]
        deleted = _as_deleted(dtype, entries[rows].compress(hidden), codes[hidden], block.coder)
        aside += exchange.put(task.url(f"codes{number}"), deleted)
    return files, aside


def are_unseen(entries: Records) -> Mask:
    """The ids that have trained and have no code."""
    result: Mask = (entries["used"] == TRAIN) & (entries["memory"] != Memory.CODED.value)
    return result


def write_deleted(stage: Stage, output: str, deleted: Deleted, width: int) -> list[Staged]:
    """With each of its coders that some code still needs."""
    dtype = deleted_dtype(width)
    batches = enumerate(exchange.batches(deleted.codes, _FILE_BYTES // dtype.itemsize))
    written = stage.map("deleted", _write_deleted, [(*batch, dtype, output) for batch in batches])
    used = {*flatten(numbers for _, numbers in written)}
    coders = [(number, url, output) for number, url in deleted.coders if number in used]
    return [file for file, _ in written] + stage.map("coders", _write_coder, coders)


def _write_deleted(
    task: Task, number: int, parcels: Sequence[Parcel], dtype: np.dtype[Any], output: str
) -> tuple[Staged, list[int]]:
    deleted = exchange.load(parcels, dtype)
    deleted = deleted.take(np.lexsort((deleted["signature"], deleted["hash"][:, 0])))
    table = ledger.of_hashes(deleted["hash"])
    for name in ("signature", "coder"):
        table = table.append_column(name, pa.array(deleted[name].copy()))
    table = table.append_column("code", _as_column(deleted["code"]))
    file = manifest.write_parquet(task, output, f"{ledger.DELETED}part-{number:05}.parquet", table)
    return file, np.unique(deleted["coder"]).tolist()


def _write_coder(task: Task, number: int, url: str, output: str) -> Staged:
    path = f"{ledger.OLD_CODERS}{number:016x}.npz"
    return stage_file(task, output, path, bytes(scratch.read(url)))
