"""The splits stage: each row's set, from a column of the corpus or from a table of ids."""

from collections import ChainMap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.config.inspections import Audit
from kinsplit.core.arrays import Array, first_equal, flatten, numbered, records
from kinsplit.core.counts import added_counts
from kinsplit.core.errors import InputError
from kinsplit.core.schema import EXCLUDED, SPLITS
from kinsplit.core.spelling import folded, matching, quoted
from kinsplit.engine import (
    Bucket,
    Executor,
    MapOutputs,
    Matches,
    Shuffle,
    Task,
    join,
    stage,
)
from kinsplit.stages.bounds import pinned
from kinsplit.stages.constraints import Bounds
from kinsplit.stages.ingest.ids import first_id, id_hashes, ids_by_hash
from kinsplit.stages.members import PLACEMENT, Members, RowSource
from kinsplit.stages.publish.check_rows import TimeRanges, time_ranges, widest_ranges
from kinsplit.tables import column_bindings, frames
from kinsplit.tables.auxiliary import resolver_for
from kinsplit.tables.columns import column_types, values
from kinsplit.tables.columns.definitions import METADATA, Column
from kinsplit.tables.columns.times import UNDATED
from kinsplit.tables.corpus import Corpus
from kinsplit.tables.frames import Frame, View
from kinsplit.tables.headers import Headers
from kinsplit.tables.shards import Partition, Table

#: The splits that are audited, and those of them that are held out.
SETS, HELD_OUT = SPLITS[:EXCLUDED], SPLITS[1:EXCLUDED]
#: In the order of `SPLITS`. `eval` and `holdout` are left out, as people mean either set by them.
_NAMES = (
    ("train", "training", "trn"),
    ("validation", "val", "valid", "validate", "dev", "development"),
    ("test", "testing", "tst"),
    ("excluded", "exclude", "unused", "ignore", "ignored", "none", ""),
)
_CODES = {name: code for code, names in enumerate(_NAMES) for name in names}
#: A row of `--splits`. The join changes its position from that in the table to that in the corpus.
_LISTED = np.dtype([("hash", np.uint64, 2), ("position", np.int64), ("split", np.int8)], align=True)


class GivenSets(NamedTuple):
    """The split that is audited, for one partition or for the whole corpus."""

    #: For each partition: `BOUNDS` that pin each row to its set, and that set as a `PLACEMENT`.
    bounds_urls: list[str]
    placement_urls: list[str]
    rows: dict[str, int]
    times: TimeRanges
    undated_rows: int
    #: Each name of a set as the input writes it, and its index in `SPLITS`.
    set_names: dict[str, int]
    #: The rows that the table lacks, and each set's ids that the corpus lacks.
    unlisted_rows: int = 0
    unknown_ids: Sequence[int] = (0,) * EXCLUDED
    #: Whether the table has an id more than once.
    has_repeats: bool = False

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.bounds_urls)

    @property
    def held_out_rows(self) -> int:
        return self.rows["validation"] + self.rows["test"]


def splits_of(rows: Members) -> Array:
    """Return each row's index in `SPLITS`, from the bounds that `read_given_sets` has pinned."""
    splits: Array = np.minimum(rows.bounds["place"], np.int8(EXCLUDED))
    return splits


def id_name(job: Audit, names: Sequence[str]) -> str:
    """Name the id column of a table that has the columns `names`.

    It is `--id`, unless the table has a column `id` and either lacks `--id` or is a manifest. So a
    manifest's `row` or `group` is never taken for the id.
    """
    is_manifest = {"split", "group", "group_rows", "shard", "row"} <= {*names}
    prefers_id = is_manifest or not matching(job.id, names)
    return "id" if prefers_id and matching("id", names) else job.id


def listed_table(job: Audit, headers: Headers, corpus: Corpus) -> tuple[Table, View]:
    """Return the table of `--splits` and a view of its ids and sets. Raises if it is empty."""
    table = headers.table(headers.listing.others[f"--splits {job.splits}"], corpus.partition_rows)
    if not table.rows:
        raise InputError(f"--splits {job.splits} has no rows.")
    resolver, names = resolver_for(job, headers, table), table.columns
    ids = column_bindings.id_column(resolver.stored("--splits", METADATA, id_name(job, names)))
    sets = resolver.stored("--split-column", METADATA, job.set_column)
    return table, View([ids, _single(sets)])


@stage("splits")
def read_given_sets(
    executor: Executor, job: Audit, headers: Headers, corpus: Corpus, sources: Sequence[RowSource]
) -> GivenSets:
    """Find each row's set. A row that is filtered out, or not in `--splits`, is excluded.

    Raises `InputError` unless two sets have rows, and each listed set has an id that the corpus
    has. It also does if no row trains while some are excluded, or if an id is in two sets.
    """
    if job.splits:
        given = _join_table(executor, job, *listed_table(job, headers, corpus), sources)
    else:
        view = View([_single(corpus.bindings.more[job.set_column])], corpus.bindings.where)
        given = _combined(executor.each("read", _from_column, sources, view))
    rows, codes = given.rows, given.set_names.values()
    for name in (SPLITS[code] for code in codes if code != EXCLUDED and given.unknown_ids[code]):
        if not rows[name]:
            raise InputError(
                f"--splits {job.splits}: no id of its {name} set is in the corpus, so that set "
                "cannot be checked. Write its ids as the corpus does."
            )
    if rows["excluded"] and not rows["train"] and given.held_out_rows:
        raise InputError(
            f"No row trains, and {rows['excluded']:,} are in no set. If they are for training, "
            "name their set train. --derive can do that."
        )
    if len(present := [name for name in SETS if rows[name]]) < 2:
        raise InputError(
            f"{f'Only {present[0]} has' if present else 'No set has'} rows, so nothing could leak. "
            f"Check the column {job.set_column!r}{' and --where' if job.where else ''}. Folds are "
            "not audited."
        )
    return given


def _combined(parts: Sequence[GivenSets]) -> GivenSets:
    return GivenSets(
        flatten(part.bounds_urls for part in parts),
        flatten(part.placement_urls for part in parts),
        dict(added_counts(part.rows for part in parts)),
        widest_ranges([part.times for part in parts]),
        sum(part.undated_rows for part in parts),
        {name: code for part in parts for name, code in part.set_names.items()},
        sum(part.unlisted_rows for part in parts),
    )


def _single(column: Column) -> Column:
    column_types.check_single(column.what, column.kinds)
    return column


def _split_codes(frame: Frame, column: Column, set_names: dict[str, int]) -> Array:
    """Return each row's index in `SPLITS`. The names that occur are added to `set_names`."""
    cells = pc.if_else(frame.passes_where, frame.as_bytes(column), None).fill_null(b"")
    distinct, index = numbered(cells)
    names = [*map(values.shown, distinct.to_pylist())]
    with frame.naming(column, "Use train, validation, test and excluded. --derive can rename sets"):
        for number, name in enumerate(names):
            if folded(name) not in _CODES:
                row = int(np.argmax(index == number))
                raise values.BadValueError(row, f"{name[:60]!r} names no set")
            set_names[name] = _CODES[folded(name)]
    codes: Array = np.array([set_names[name] for name in names], np.int8)[index]
    return codes


def _from_column(task: Task, source: RowSource, view: View) -> GivenSets:
    set_names, batches = dict[str, int](), frames.frames(source.partition, view, source.joined)
    codes = np.concatenate([_split_codes(frame, view.columns[0], set_names) for frame in batches])
    return _pin(task, source, codes)._replace(set_names=set_names)


def _from_table(task: Task, source: RowSource, bucket: Bucket) -> GivenSets:
    listed, split = bucket.load(), np.full(source.stop - source.start, -1, np.int8)
    split[listed["position"] - source.start] = listed["split"]
    return _pin(task, source, split)


def _pin(task: Task, source: RowSource, split: Array) -> GivenSets:
    """Store and count one partition's splits. In `split`, -1 is a row that the table lacks."""
    rows = source.files.load()
    unlisted = int(np.sum((split < 0) & ~rows["filtered"]))
    split[(split < 0) | rows["filtered"]] = EXCLUDED
    return GivenSets(
        [task.put_array("bounds", pinned(split))],
        [task.put_array("placement", records(PLACEMENT, split=split))],
        dict(zip(SPLITS, np.bincount(split, minlength=len(SPLITS)).tolist(), strict=True)),
        time_ranges(rows["time"], {name: split == n for n, name in enumerate(SETS)}),
        int(np.sum((rows["time"] == UNDATED) & (split != EXCLUDED))),
        {},
        unlisted,
    )


def _join_table(
    executor: Executor, job: Audit, table: Table, view: View, sources: Sequence[RowSource]
) -> GivenSets:
    """Read the sets from `--splits`, by a join with the corpus on the ids."""
    by_id = Shuffle.by_hash(executor.budget, _LISTED, sources[-1].stop + table.rows)
    back = Shuffle.by_position(executor.budget, _LISTED, sources)
    written, seen = zip(*executor.each("list", _list, table.runs, view, by_id), strict=True)
    ids, listed = ids_by_hash(executor, by_id, sources), by_id.read(executor, "listed", written)
    results = join(executor, "join", ids, listed, _join_bucket, back)
    outputs, unknown, distinct, clashes = zip(*results, strict=True)

    def their_id(position: int) -> str:
        return quoted(frames.row_text(table.span(position, position + 1), view, (), 0)[0])

    if clash := min(filter(None, clashes), default=None):
        name, places = their_id(clash[0]), [*map(table.place, clash)]
        if name == quoted(""):
            raise InputError(f"--splits: {places[0]} has no id. Give one, or drop the row.")
        raise InputError(
            f"--splits: the id {name} is in two sets, which is a leak in itself: see "
            f"{', and '.join(places)}. Keep it in one, and audit again."
        )
    if not any(outputs):
        raise InputError(
            f"--splits {job.splits}: no id matches. The corpus has ids such as "
            f"{quoted(executor.one('example', first_id, sources[0].files))}, and the "
            f"table such as {their_id(0)}. Make the corpus's ids agree with --derive."
        )
    placed = back.read(executor, "placed", outputs)
    given = _combined(executor.map("place", _from_table, zip(sources, placed, strict=True)))
    unknown_ids, has_repeats = np.sum(unknown, axis=0).tolist(), sum(distinct) < table.rows
    set_names = dict(ChainMap(*seen))
    return given._replace(set_names=set_names, unknown_ids=unknown_ids, has_repeats=has_repeats)


def _list(task: Task, run: Partition, view: View, to: Shuffle) -> tuple[MapOutputs, dict[str, int]]:
    """Shuffle some rows of `--splits` by id, without repeats. Also returns their sets' names."""
    (ids, sets), names = view.columns, dict[str, int]()
    batches = frames.frames(run, view)
    read = [(frame.as_bytes(ids), _split_codes(frame, sets, names)) for frame in batches]
    hashes = id_hashes(pa.concat_arrays([texts for texts, _ in read]))
    split = np.concatenate([codes for _, codes in read])
    listed = records(_LISTED, position=run.positions, hash=hashes, split=split)
    is_first = first_equal(split, *hashes.T) == np.arange(len(split))
    return to.write(task, listed.compress(is_first)), names


def _join_bucket(
    task: Task, matches: Matches, back: Shuffle
) -> tuple[MapOutputs, list[int], int, list[int]]:
    """Send one bucket's matched rows to their partitions.

    Also returns each set's number of unknown ids, and the number of distinct ids. If an id is in
    two sets, it returns only the positions of two such rows in the table, as the last item.
    """
    listed, first = matches.probe, first_equal(*matches.probe["hash"].T)
    for row in np.flatnonzero(listed["split"] != listed["split"][first])[:1]:
        return [], [], 0, listed["position"][[first[row], row]].tolist()
    is_first, (rows, found) = first == np.arange(len(first)), matches.pairs()
    unknown = np.bincount(listed["split"][is_first & ~matches.found], minlength=len(SPLITS))
    found["position"] = rows["position"]
    return back.write(task, found), unknown[:EXCLUDED].tolist(), int(is_first.sum()), []
