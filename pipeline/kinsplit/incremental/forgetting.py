"""`--forget`: erasing the codes of some ids, now and in every later output of the chain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, find_hashes, records
from kinsplit.groups.known import ids_by_hash
from kinsplit.groups.past import Memory
from kinsplit.incremental.ledger import ENTRY
from kinsplit.names import quoted
from kinsplit.reading import frames, values
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.frames import View
from kinsplit.reading.others import IdList
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.rows import HASHED
from kinsplit.reading.shards import Block
from kinsplit.report import Notice
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal.deleted import deleted_dtype


class Forgotten(NamedTuple):
    #: For each block, its rows that are listed, as `INDEX`.
    rows: list[list[Parcel]]
    #: What is left of the absent ids' entries, and of the deleted codes.
    absent: list[Parcel]
    codes: list[Parcel]
    notices: list[Notice]


class _Erased(NamedTuple):
    rows: list[Spill]
    absent: list[Parcel]
    codes: list[Parcel]
    #: How many of the listed ids no run has had, and the first one's position in the list.
    unknown_ids: int
    first_unknown: list[int]


def forget(
    stage: Stage,
    listed: IdList,
    corpus: Corpus,
    files: Sequence[RowFiles],
    absent: Sequence[Parcel],
    codes: Sequence[Parcel],
) -> Forgotten:
    """The list, the corpus, the absent ids and their codes all meet by the hash of the id."""
    budget, code_dtype, view = stage.budget, deleted_dtype(corpus.width), View([listed.id])
    size = (corpus.rows + listed.table.rows) * HASHED.itemsize
    size += exchange.count(absent) * ENTRY.itemsize + exchange.count(codes) * code_dtype.itemsize
    to = Exchange(HASHED, parts := budget.parts(size), budget.fan_out)
    sent = stage.map("read", _read, [(block, view, to) for block in listed.table.blocks])
    sides = (
        to.deliver(stage, "listed", flatten(sent)),
        ids_by_hash(stage, corpus, files, parts),
        _by_id(stage, "absent", absent, ENTRY, parts),
        _by_id(stage, "codes", codes, code_dtype, parts),
    )
    by_block = Exchange(HASHED, len(files), budget.fan_out)
    jobs = ((*job, code_dtype, corpus.block_rows, by_block) for job in zip(*sides, strict=True))
    erased = stage.map("erase", _erase, jobs)
    found = by_block.deliver(stage, "rows", flatten(part.rows for part in erased))
    rows = stage.map("rows", _rows, ((parcels, corpus.block_rows) for parcels in found))
    notices = []
    if unknown := sum(part.unknown_ids for part in erased):
        first = min(flatten(part.first_unknown for part in erased))
        example = stage.one("example", _spell, listed.table.span(first, first + 1), view)
        notices.append(
            Notice(
                code="unknown_ids",
                message=f"{unknown:,} of the {listed.table.rows:,} ids of --forget were in no run, "
                f"such as {quoted(example[:60])}, so nothing was erased for them.",
                remedy="Spell them as the corpus did, unless the table is about more than that.",
            )
        )
    kept = (flatten(part.absent for part in erased), flatten(part.codes for part in erased))
    return Forgotten(rows, *kept, notices)


def _read(task: Task, block: Block, view: View, to: Exchange) -> list[Spill]:
    ids = frames.spelled(block, view)
    hashes = values.hash128(ids)
    sent = records(HASHED, hash=hashes, position=block.positions, bucket=hashes[:, 0] % to.buckets)
    return to.send(task.url("ids"), sent.compress(ids.is_valid().to_numpy(False)))


def _spell(task: Task, row: Block, view: View) -> str:
    return frames.spell_row(row, view, (), 0)[0]


def _by_id(
    stage: Stage, step: str, parcels: Sequence[Parcel], dtype: np.dtype[Any], parts: int
) -> Delivered:
    to = Exchange(dtype, parts, stage.budget.fan_out)
    batches = exchange.batches(parcels, stage.budget.task_bytes // (2 * dtype.itemsize))
    return to.deliver(stage, step, flatten(stage.map(step, _send, [(b, to) for b in batches])))


def _send(task: Task, parcels: Sequence[Parcel], to: Exchange) -> list[Spill]:
    sent = exchange.load(parcels, to.dtype)
    sent["bucket"] = sent["hash"][:, 0] % to.buckets
    return to.send(task.url("records"), sent)


def _erase(
    task: Task,
    listed_parcels: Sequence[Parcel],
    row_parcels: Sequence[Parcel],
    absent_parcels: Sequence[Parcel],
    code_parcels: Sequence[Parcel],
    code_dtype: np.dtype[Any],
    block_rows: int,
    by_block: Exchange,
) -> _Erased:
    listed, rows = exchange.load(listed_parcels, HASHED), exchange.load(row_parcels, HASHED)
    absent, codes = exchange.load(absent_parcels, ENTRY), exchange.load(code_parcels, code_dtype)
    is_known = find_hashes(np.concatenate([rows["hash"], absent["hash"]]), listed["hash"])[1]
    rows = rows.compress(find_hashes(listed["hash"], rows["hash"])[1])
    rows["bucket"] = rows["position"] // block_rows
    absent["memory"][find_hashes(listed["hash"], absent["hash"])[1]] = Memory.FORGOTTEN
    codes = codes.compress(~find_hashes(listed["hash"], codes["hash"])[1])
    unknown = np.sort(listed["position"][~is_known])
    return _Erased(
        by_block.send(task.url("rows"), rows),
        exchange.put(task.url("absent"), absent),
        exchange.put(task.url("codes"), codes),
        len(unknown),
        unknown[:1].tolist(),
    )


def _rows(task: Task, parcels: Sequence[Parcel], block_rows: int) -> list[Parcel]:
    rows = exchange.load(parcels, HASHED)["position"] % block_rows
    return exchange.put(task.url("rows"), rows.astype(INDEX))
