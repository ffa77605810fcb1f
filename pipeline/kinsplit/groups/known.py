"""The pairs stage: link the rows whose ids a table lists side by side.

A cell names the row that has its id or, if none has, the one whose id has its canonical form.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Array, find_hashes, first_equal, records
from kinsplit.errors import InputError
from kinsplit.groups import forest
from kinsplit.names import quoted
from kinsplit.reading import frames, values
from kinsplit.reading.canonical import DIFFERENCES, canonical_ids
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.frames import View
from kinsplit.reading.keys import KeyForm
from kinsplit.reading.others import PairList
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.rows import HASHED
from kinsplit.reading.shards import Block, Table
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import BUCKET, Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task

#: The id in cell `cell` of the table, which has two a row, and half the hash of the id beside it.
_LISTED = np.dtype(
    [("hash", np.uint64, 2), ("cell", np.int64), ("partner", np.uint64), BUCKET], align=True
)
#: The same, with the position of the row that has the id.
END = np.dtype([("position", np.int64), ("cell", np.int64), ("partner", np.uint64), BUCKET])
#: The position for a cell that no row fits, and for one that several do.
_UNKNOWN, _AMBIGUOUS = -1, -2


class Known(NamedTuple):
    links: list[Parcel]
    #: `END` records, for every id that a row has.
    ends: list[Parcel]
    #: Those of them whose partner no row has.
    dangling: list[Parcel]
    #: The cells that hold no row's id, and the first of them.
    unknown_ids: int
    example: str | None


def link_known(
    stage: Stage, pairs: PairList, key: int, corpus: Corpus, blocks: Sequence[RowFiles]
) -> Known:
    """Raises `InputError` if no row has any id of the table, or if an id fits several rows."""
    if not pairs.table.rows:
        return Known([], [], [], 0, None)
    exact, form = _match(stage, pairs, corpus, blocks, "exact"), corpus.recipe.key_form
    has_unmatched = sum(map(exchange.count, exact)) < 2 * pairs.table.rows
    respelled: Iterable[Sequence[Parcel]] = [()] * len(pairs.table.blocks)
    if has_unmatched and form != "exact":
        respelled = _match(stage, pairs, corpus, blocks, form)
    jobs = zip(pairs.table.blocks, exact, respelled, strict=True)
    tied = stage.map("tie", _tie, ((*job, View(pairs.ends), key, form) for job in jobs))
    ends = flatten(own.ends for own in tied)
    example = next(filter(None, (own.example for own in tied)), "")
    if not ends:
        ours = stage.one("example", first_id, blocks[0])
        raise InputError(
            f"{pairs.what}: no id matches. The corpus has ids such as {quoted(ours)}, and the "
            f"table such as {quoted(example)}. Name other columns with --pair-columns, or make the "
            "corpus's ids agree with --derive."
        )
    unknown = sum(own.unknown_ids for own in tied)
    links, dangling = flatten(own.links for own in tied), flatten(own.dangling for own in tied)
    return Known(links, ends, dangling, unknown, example if unknown else None)


def _match(
    stage: Stage, pairs: PairList, corpus: Table, blocks: Sequence[RowFiles], form: KeyForm
) -> Delivered:
    """For each block of the table, an `END` for each cell that equals an id in this form."""
    budget, table = stage.budget, pairs.table
    parts = budget.parts(corpus.rows * HASHED.itemsize)
    ids = ids_by_hash(stage, corpus, blocks, parts, form)
    by_id, view = Exchange(_LISTED, parts, budget.fan_out), View(pairs.ends)
    read = stage.map(f"{form}/read", _read, [(block, view, form, by_id) for block in table.blocks])
    cells = by_id.deliver(stage, f"{form}/cells", flatten(read))
    by_block = Exchange(END, len(table.blocks), budget.fan_out)
    # One id may be in millions of pairs.
    meetings = (
        (own, batch, 2 * table.block_rows, by_block)
        for own, listed in zip(ids, cells, strict=True)
        for batch in exchange.batches(listed, budget.task_bytes // (2 * _LISTED.itemsize))
    )
    met = stage.map(f"{form}/meet", _meet, meetings)
    return by_block.deliver(stage, f"{form}/ends", flatten(met))


def ids_by_hash(
    stage: Stage, corpus: Table, blocks: Sequence[RowFiles], parts: int, form: KeyForm = "exact"
) -> Delivered:
    """A `HASHED` record for each row, in the bucket of its hash's first word modulo `parts`."""
    to = Exchange(HASHED, parts, stage.budget.fan_out)
    jobs = [(*own, form, to) for own in zip(corpus.blocks, blocks, strict=True)]
    return to.deliver(stage, f"{form}/ids", flatten(stage.map(f"{form}/ids", _send_ids, jobs)))


def first_id(task: Task, files: RowFiles) -> str:
    return values.spell(files.load_values()["id"][:1])[0]


def _in_form(spellings: pa.Array, form: KeyForm) -> pa.Array:
    return spellings if form == "exact" else canonical_ids(spellings)


def _send_ids(
    task: Task, block: Block, files: RowFiles, form: KeyForm, to: Exchange
) -> list[Spill]:
    if form == "exact":
        hashes = files.load_hashes()
    else:
        ids = values.as_bytes(files.load_values()["id"].combine_chunks())
        hashes = values.hash128(_in_form(ids, form))
    sent = records(HASHED, hash=hashes, position=block.positions, bucket=hashes[:, 0] % to.buckets)
    return to.send(task.url("ids"), sent)


def _cell_hashes(block: Block, view: View, form: KeyForm) -> Array:
    """Two for each row of the table. An empty cell hashes as the empty id, which no row has."""
    read = [[frame.spelled(end) for end in view.columns] for frame in frames.frames(block, view)]
    sides = (_in_form(pa.concat_arrays(side), form) for side in zip(*read, strict=True))
    return np.stack(list(map(values.hash128, sides)), axis=1).reshape(-1, 2)


def _read(task: Task, block: Block, view: View, form: KeyForm, to: Exchange) -> list[Spill]:
    hashes = _cell_hashes(block, view, form)
    cells = np.arange(len(hashes))
    sent = records(
        _LISTED,
        hash=hashes,
        cell=2 * block.start + cells,
        partner=hashes[cells ^ 1, 0],
        bucket=hashes[:, 0] % to.buckets,
    )
    return to.send(task.url("cells"), sent)


def _meet(
    task: Task, ids: Sequence[Parcel], listed: Sequence[Parcel], block_cells: int, to: Exchange
) -> list[Spill]:
    ours, theirs = exchange.load(ids, HASHED), exchange.load(listed, _LISTED)
    index, is_known = find_hashes(ours["hash"], theirs["hash"])
    theirs, first = theirs.compress(is_known), first_equal(*ours["hash"].T)
    is_shared = np.bincount(first, minlength=len(ours)) > 1
    ends = records(
        END,
        position=np.where(is_shared, _AMBIGUOUS, ours["position"])[index[is_known]],
        cell=theirs["cell"],
        partner=theirs["partner"],
        bucket=theirs["cell"] // block_cells,
    )
    return to.send(task.url("ends"), ends)


def _tie(
    task: Task,
    block: Block,
    exact: Sequence[Parcel],
    respelled: Sequence[Parcel],
    view: View,
    key: int,
    form: KeyForm,
) -> Known:
    ends = np.concatenate([exchange.load(exact, END), exchange.load(respelled, END)])
    ends = ends.compress(first_equal(ends["cell"]) == np.arange(len(ends)))
    cells, positions = ends["cell"] - 2 * block.start, np.full(2 * len(block.positions), _UNKNOWN)
    positions[cells] = ends["position"]

    def spell(cell: int) -> str:
        return frames.spell_row(block, view, (), cell // 2)[cell % 2]

    for cell in np.flatnonzero(positions == _AMBIGUOUS)[:1].tolist():
        raise InputError(
            f"--pairs: no row has the id {quoted(spell(cell))}, and several have one that differs "
            f"from it only in {DIFFERENCES}. Spell it as the corpus does, or pass --exact-keys."
        )
    is_dangling = positions[cells ^ 1] == _UNKNOWN
    dangling = ends[:0]
    if is_dangling.any():
        # The history has ids as they were written, and the table may spell one another way.
        partners = [
            _cell_hashes(block, view, f)[cells[is_dangling] ^ 1, 0] for f in ("exact", form)
        ]
        dangling = np.tile(ends.compress(is_dangling), 2)
        dangling["partner"] = np.concatenate(partners)
    a, b = positions.reshape(-1, 2).T
    is_tie = (a >= 0) & (b >= 0) & (a != b)
    unknown = np.flatnonzero(positions == _UNKNOWN)
    return Known(
        exchange.put(task.url("links"), forest.key_links(a[is_tie], b[is_tie], np.array(key))),
        exchange.put(task.url("ends"), ends),
        exchange.put(task.url("dangling"), dangling),
        len(unknown),
        spell(int(unknown[0])) if len(unknown) else None,
    )
