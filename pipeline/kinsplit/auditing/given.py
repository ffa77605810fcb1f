"""The splits stage: each row's set, from a column of the corpus or from a table of ids."""

from collections import ChainMap, Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, Mask, find_hashes, first_equal, records
from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.errors import InputError
from kinsplit.groups import known, past
from kinsplit.groups.members import Members
from kinsplit.groups.past import Mark, Place
from kinsplit.inspections import Audit
from kinsplit.names import folded, matching, quoted
from kinsplit.output.stage import time_ranges
from kinsplit.reading import column_types, frames, recipe, values
from kinsplit.reading.columns import METADATA, Column
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.frames import Frame, View
from kinsplit.reading.headers import Headers
from kinsplit.reading.others import scope_of
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.rows import HASHED
from kinsplit.reading.scope import Named
from kinsplit.reading.shards import Block, Table
from kinsplit.reading.times import UNDATED
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task

#: In the order of `SPLITS`. `eval` and `holdout` are left out, as people mean either set by them.
_SPELLINGS = (
    ("train", "training", "trn"),
    ("validation", "val", "valid", "validate", "dev", "development"),
    ("test", "testing", "tst"),
    ("excluded", "exclude", "unused", "ignore", "ignored", "none", ""),
)
_CODES = {name: code for code, names in enumerate(_SPELLINGS) for name in names}
#: A row of the table, and then the row of the corpus that has its id.
_LISTED = np.dtype(
    [("hash", np.uint64, 2), ("position", np.int64), ("split", np.int8), BUCKET], align=True
)


class Given(NamedTuple):
    #: For each block, a `PAST` record for each row, so that a group's mark is its earliest set.
    urls: list[str]
    rows: dict[str, int]
    times: dict[str, tuple[int, int]]
    undated_rows: int
    #: The split of each name that was met.
    spellings: dict[str, int]
    #: The rows that the table lacks, and each set's ids that the corpus lacks.
    unlisted_rows: int = 0
    unknown_ids: Sequence[int] = (0,) * EXCLUDED
    #: Whether the table has an id more than once.
    has_repeats: bool = False


def splits_of(rows: Members) -> Array:
    splits: Array = np.minimum(rows.past["place"], np.int8(EXCLUDED))
    return splits


def placed(rows: Members) -> tuple[Array, Mask]:
    return splits_of(rows), np.zeros(len(rows.tag), bool)


def id_name(job: Audit, names: Sequence[str]) -> str:
    """The id column of a table with these columns. A manifest's `row` or `group` is none."""
    is_manifest = {"split", "group", "group_rows", "shard", "row"} <= {*names}
    return (
        "id" if matching("id", names) and (is_manifest or not matching(job.id, names)) else job.id
    )


def listed_table(job: Audit, headers: Headers, corpus: Corpus) -> tuple[Table, View]:
    """That of `--splits`, and the view of its ids and sets."""
    shards = [headers.shards[own] for own in headers.listing.others[f"--splits {job.splits}"]]
    table = Table([shard for shard in shards if shard.rows], corpus.block_rows)
    if not table.rows:
        raise InputError(f"--splits {job.splits} has no rows.")
    scope, names = scope_of(job, headers, table), Named("", table).columns
    ids = recipe.id_column(scope.stored("--splits", METADATA, id_name(job, names)))
    return table, View([ids, _single(scope.stored("--split-column", METADATA, job.set_column))])


def read_splits(
    stage: Stage,
    job: Audit,
    headers: Headers,
    corpus: Corpus,
    files: Sequence[RowFiles],
    joined: Sequence[Sequence[str]],
) -> Given:
    blocks, spellings = list(zip(corpus.blocks, files, strict=True)), dict[str, int]()
    unknown, has_repeats = [0] * EXCLUDED, False
    if job.splits:
        listed, unknown, has_repeats, spellings = _match(
            stage, job, *listed_table(job, headers, corpus), corpus, files
        )
        found = stage.map("place", _from_table, [(*b, listed[b[0].number]) for b in blocks])
    else:
        view = View([_single(corpus.recipe.more[job.set_column])], corpus.recipe.where)
        found = stage.map("read", _from_column, [(*b, view, joined[b[0].number]) for b in blocks])
    rows: Counter[str] = Counter()
    for own in found:
        rows.update(own.rows)
    for name in (SPLITS[code] for code in spellings.values() if code != EXCLUDED and unknown[code]):
        if not rows[name]:
            raise InputError(
                f"--splits {job.splits}: no id of its {name} set is in the corpus, so that set "
                "cannot be checked. Spell its ids as the corpus does."
            )
    if rows["excluded"] and not rows["train"] and rows["validation"] + rows["test"]:
        raise InputError(
            f"No row trains, and {rows['excluded']:,} are in no set. If those train, name them "
            "train, as --derive can."
        )
    if len(present := [name for name in SPLITS[:EXCLUDED] if rows[name]]) < 2:
        raise InputError(
            f"{f'Only {present[0]} has' if present else 'No set has'} rows, so nothing could leak. "
            f"Check the column {job.set_column!r}{' and --where' * bool(job.where)}. Folds are not "
            "audited."
        )
    return Given(
        flatten(own.urls for own in found),
        dict(rows),
        time_ranges([own.times for own in found]),
        sum(own.undated_rows for own in found),
        spellings | {name: code for own in found for name, code in own.spellings.items()},
        sum(own.unlisted_rows for own in found),
        unknown,
        has_repeats,
    )


def _single(column: Column) -> Column:
    column_types.check_single(column.what, column.kinds)
    return column


def _codes(frame: Frame, column: Column, spellings: dict[str, int]) -> Array:
    """Each row's split. `spellings` gets those that were met."""
    spelled = pc.if_else(frame.kept, frame.spelled(column), None).fill_null(b"").dictionary_encode()
    index, names = spelled.indices.to_numpy(), [*map(values.shown, spelled.dictionary.to_pylist())]
    with frame.naming(
        column, "Use train, validation, test and excluded, as --derive can make them"
    ):
        for number, name in enumerate(names):
            if folded(name) not in _CODES:
                row = int(np.argmax(index == number))
                raise values.BadValueError(row, f"{name[:60]!r} names no set")
            spellings[name] = _CODES[folded(name)]
    codes: Array = np.array([spellings[name] for name in names], np.int8)[index]
    return codes


def _from_column(
    task: Task, block: Block, files: RowFiles, view: View, joined: Sequence[str]
) -> Given:
    met: dict[str, int] = {}
    codes = [_codes(frame, view.columns[0], met) for frame in frames.frames(block, view, joined)]
    return _kept(task, files, np.concatenate(codes))._replace(spellings=met)


def _from_table(task: Task, block: Block, files: RowFiles, parcels: Sequence[Parcel]) -> Given:
    listed, split = exchange.load(parcels, _LISTED), np.full(block.stop - block.start, -1, np.int8)
    split[listed["position"] - block.start] = listed["split"]
    return _kept(task, files, split)


def _kept(task: Task, files: RowFiles, split: Array) -> Given:
    """-1 is the split of a row that the table lacks."""
    rows = files.load()
    unlisted = int(np.sum((split < 0) & ~rows["filtered"]))
    split[(split < 0) | rows["filtered"]] = EXCLUDED
    own, is_dated = past.unknown(len(split)), rows["time"] != UNDATED
    own["place"] = np.where(split == EXCLUDED, Place.UNUSED, split)
    own["mark"] = np.where(split == EXCLUDED, Mark.NEW, split)
    scratch.write_array(task.url("past"), own)
    dated = {
        name: rows["time"][is_dated & (split == n)] for n, name in enumerate(SPLITS[:EXCLUDED])
    }
    return Given(
        [task.url("past")],
        dict(zip(SPLITS, np.bincount(split, minlength=len(SPLITS)).tolist(), strict=True)),
        {name: (int(own.min()), int(own.max())) for name, own in dated.items() if len(own)},
        int(np.sum(~is_dated & (split != EXCLUDED))),
        {},
        unlisted,
    )


def _match(
    stage: Stage, job: Audit, table: Table, view: View, corpus: Corpus, files: Sequence[RowFiles]
) -> tuple[exchange.Delivered, list[int], bool, dict[str, int]]:
    """Each block's `_LISTED` records, and `unknown_ids`, `has_repeats` and `spellings`."""
    parts = stage.budget.parts((corpus.rows + table.rows) * _LISTED.itemsize)
    by_id, by_block = (Exchange(_LISTED, n, stage.budget.fan_out) for n in (parts, len(files)))
    ours = known.ids_by_hash(stage, corpus, files, parts)
    sent, met = zip(
        *stage.map("list", _list, [(run, view, by_id) for run in table.runs]), strict=True
    )
    theirs = by_id.deliver(stage, "listed", flatten(sent))
    meetings = ((*own, corpus.block_rows, by_block) for own in zip(ours, theirs, strict=True))
    spills, unknown, distinct, clashes = zip(*stage.map("meet", _meet, meetings), strict=True)

    def their_id(position: int) -> str:
        return quoted(frames.spell_row(table.span(position, position + 1), view, (), 0)[0])

    if clash := min(filter(None, clashes), default=None):
        if their_id(clash[0]) == quoted(""):
            raise InputError(
                f"--splits: {table.place(clash[0])} has no id. Give one, or drop the row."
            )
        raise InputError(
            f"--splits: the id {their_id(clash[0])} is in two sets, which is a leak in itself: see "
            f"{', and '.join(map(table.place, clash))}. Keep it in one, and audit again."
        )
    if not any(spills):
        raise InputError(
            f"--splits {job.splits}: no id matches. The corpus has ids such as "
            f"{quoted(stage.one('example', known.first_id, files[0]))}, and the table such as "
            f"{their_id(0)}. Make the corpus's ids agree with --derive."
        )
    return (
        by_block.deliver(stage, "placed", flatten(spills)),
        np.sum(unknown, axis=0).tolist(),
        sum(distinct) < table.rows,
        dict(ChainMap(*met)),
    )


def _list(task: Task, run: Block, view: View, to: Exchange) -> tuple[list[Spill], dict[str, int]]:
    (ids, sets), met = view.columns, dict[str, int]()
    read = [(own.spelled(ids), _codes(own, sets, met)) for own in frames.frames(run, view)]
    spelled, split = (
        pa.concat_arrays([own for own, _ in read]),
        np.concatenate([c for _, c in read]),
    )
    hashes = values.hash128(spelled)
    sent = records(
        _LISTED, position=run.positions, hash=hashes, split=split, bucket=hashes[:, 0] % to.buckets
    )
    is_first = first_equal(split, *hashes.T) == np.arange(len(sent))
    return to.send(task.url("listed"), sent.compress(is_first)), met


def _meet(
    task: Task, ids: Sequence[Parcel], listed: Sequence[Parcel], block_rows: int, to: Exchange
) -> tuple[list[Spill], list[int], int, list[int]]:
    ours, theirs = exchange.load(ids, HASHED), exchange.load(listed, _LISTED)
    first = first_equal(*theirs["hash"].T)
    for row in np.flatnonzero(theirs["split"] != theirs["split"][first])[:1]:
        return [], [], 0, theirs["position"][[first[row], row]].tolist()
    theirs = theirs.compress(first == np.arange(len(first)))
    index, is_known = find_hashes(ours["hash"], theirs["hash"])
    unknown = np.bincount(theirs["split"][~is_known], minlength=len(SPLITS))[:EXCLUDED].tolist()
    theirs = theirs.compress(is_known)
    theirs["position"] = ours["position"][index[is_known]]
    theirs["bucket"] = theirs["position"] // block_rows
    return to.send(task.url("placed"), theirs), unknown, len(is_known), []
