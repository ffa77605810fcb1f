"""The final check, block by block: read the manifests back and hold them against the input.

It uses none of the rules that wrote them. What spans blocks is sent on to `check_ties`.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import INDEX, Array, Mask
from kinsplit.assignment.rules import EXCLUDED, REASONS, SPLITS, TRAIN, Assignment
from kinsplit.groups.members import Grouped, Members
from kinsplit.groups.past import Place, is_held_out
from kinsplit.job import Job
from kinsplit.output import check_ties, coverage, manifest, tallies
from kinsplit.output.check_ties import Sent, Ties, require
from kinsplit.output.files import Staged
from kinsplit.output.manifest import Private
from kinsplit.reading.keys import KEYED
from kinsplit.reading.shards import Block
from kinsplit.reading.times import UNDATED
from kinsplit.report import Coverage
from kinsplit.runtime import exchange, store
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Task

_EXAMPLES = 5


class Checked(NamedTuple):
    #: Rows by split, reason and fold.
    rows: dict[str, int]
    #: The first and last time of each split and fold that has any.
    times: dict[str, tuple[int, int]]
    #: The train-only rows in train, and by reason.
    train_only: dict[str, int]
    never_held_out: int
    late_rows: int
    bad_positions: list[int]
    tally_url: str
    sent: Sent
    coverage: dict[str, Coverage]


class Proof(NamedTuple):
    """What a block's manifests must agree with."""

    block: Grouped
    sealed: list[Parcel]
    #: The links whose first row is in the block.
    links: list[Parcel]
    #: Its rows that go to the vault.
    private: list[Private]
    is_screened: bool


def check_block(
    task: Task,
    job: Job,
    files: Sequence[Staged],
    proof: Proof,
    assignment: Assignment,
    ties: Ties,
) -> Checked:
    block = proof.block.source.block
    name = f"the manifests of block {block.number}"
    members, values = proof.block.load(), proof.block.source.files.load_values()
    table, split, is_hidden = _read_back(job.output, files, proof.private, block, name)
    expected = {"id": values["id"], **manifest.describe_rows(proof.block, members, values)}
    if job.vault:
        must_hide = manifest.placed(assignment, True, members)[1]
        require(np.array_equal(is_hidden, must_hide), f"{name} show other rows than they should")
    original = pa.table(expected)
    for column in expected:
        is_same = pa.table([table[column]], [column]).equals(original.select([column]))
        require(is_same, f"the column {column!r} of {name} differs from the input")
    require(
        not any(table[column].null_count for column in ("group", "group_rows")),
        f"a row of {name} has no group",
    )
    reason = pc.index_in(table["reason"], pa.array(REASONS)).fill_null(-1).to_numpy()
    require(
        np.array_equal(reason >= 0, split == EXCLUDED),
        f"the reasons in {name} do not match the excluded rows",
    )
    held = (split != TRAIN) & (split != EXCLUDED)
    require(members.counted[held].all(), f"{name} hold out a row with no label, time or vector")
    require((split[members.bad] == EXCLUDED).all(), f"{name} keep a row with a bad vector")
    require(
        np.array_equal(reason == REASONS.index("filtered"), members.filtered),
        f"{name} filter other rows than --where does",
    )

    require((split[members.matched] == EXCLUDED).all(), f"{name} keep a row of a reference")
    _check_past(members, split, name)
    if proof.is_screened:
        is_clear = members.past["clear"][held].all()
        require(is_clear, f"{name} hold out a row that may pair with a deleted training row")
    _check_sets(members, split, assignment, name)
    fold = np.full(len(split), -1, np.int8)
    if assignment.folds:
        fold = table["fold"].fill_null(-1).to_numpy().astype(np.int8)
        is_fold = (fold >= 0) & (fold < assignment.folds.folds)
        require(np.array_equal(is_fold, split == TRAIN), f"the folds in {name} are not train")

    # A seal under other groups than these would prove nothing about these.
    group, group_rows = table["group"].to_numpy(), table["group_rows"].to_numpy()
    unsealed = ~members.bad
    unsealed[exchange.load(proof.sealed, INDEX)] = False
    require(np.array_equal(group, members.group), f"{name} have other groups than were sealed")
    limit = members.past["limit"]
    rows = check_ties.Rows(block.start, split, fold, group, group_rows, unsealed, limit, is_hidden)
    keyed = exchange.load(proof.block.source.files.keys, KEYED)
    scored = {own: split == SPLITS.index(own) for own in job.held_out_sets} | {"folds": fold >= 0}
    parts = {own: split == code for code, own in enumerate(SPLITS[:EXCLUDED])}
    parts |= {
        fold_name(n): fold == n for n in range(assignment.folds.folds if assignment.folds else 0)
    }
    is_dated = members.time != UNDATED
    # A train-only row is never validated on, so it may be earlier than its fold.
    in_time = {own: is_dated & (~members.train_only | (own in SPLITS)) for own in parts}
    dated = {own: members.time[mask & in_time[own]] for own, mask in parts.items()}
    counts = {own: int(mask.sum()) for own, mask in parts.items()}
    counts |= zip(
        REASONS, np.bincount(reason + 1, None, len(REASONS) + 1)[1:].tolist(), strict=True
    )
    marked = np.bincount(reason[members.train_only] + 1, None, len(REASONS) + 1)
    may_be_late = assignment.keeps_sets and assignment.timed
    never = ~assignment.eligible(members) & ~members.filtered
    parts["never_held_out"] = never
    if job.vault:
        parts[tallies.SHOWN] = ~is_hidden
    if assignment.timed:
        parts |= {f"{p.name}_window": p.window.holds(members.time) for p in assignment.picks}
    return Checked(
        rows=counts | {"excluded": int(np.sum(split == EXCLUDED))},
        times={own: (int(t.min()), int(t.max())) for own, t in dated.items() if len(t)},
        train_only=dict(zip(("train", *REASONS), marked.tolist(), strict=True)),
        never_held_out=int(never.sum()),
        late_rows=int(assignment.judge(members).late.sum()) if may_be_late else 0,
        bad_positions=block.positions[members.bad & ~members.filtered][:_EXAMPLES].tolist(),
        tally_url=tallies.write(task.url("tally"), members, values, parts),
        sent=check_ties.send(task, ties, rows, keyed, proof.links),
        coverage=coverage.count(job, members, keyed, block.start, scored),
    )


def fold_name(number: int) -> str:
    return f"fold_{number}"


def _check_sets(rows: Members, split: Array, assignment: Assignment, name: str) -> None:
    require(not is_held_out(split[rows.train_only]).any(), f"{name} hold out a train-only row")
    is_kept, is_fixed = split != EXCLUDED, (rows.fixed != TRAIN) | np.isin(split, assignment.fixed)
    require((split == rows.fixed)[is_kept & is_fixed].all(), f"{name} change a fixed set")
    # A held-out row of a giant has met itself, if it was compared at all.
    is_right = (split == rows.near)[is_kept & (rows.group_cut > 0)].all()
    require(is_right, f"{name} keep a row that may pair with another split's piece")


def _check_past(rows: Members, split: Array, name: str) -> None:
    past, is_kept = rows.past, split != EXCLUDED
    place = past["place"]
    was_held = is_held_out(place) | (place == Place.RETIRED.value)
    require((split == place)[was_held & is_kept].all(), f"{name} move a held-out row")
    require((split <= past["limit"])[is_kept].all(), f"{name} move a row to a later split")
    is_old = (place != Place.NEW.value) & (place != split) & (rows.fixed == TRAIN)
    require(not (is_old & is_held_out(split)).any(), f"{name} top up a set with an old row")


def _read_back(
    output: str, files: Sequence[Staged], private: Sequence[Private], block: Block, name: str
) -> tuple[pa.Table, Array, Mask]:
    """The rows, their splits and which are hidden, in position order. Each must be there once."""
    tables = []
    contents = store.together(output, *(partial(own.read, output) for own in files))
    for own, data in zip(files, contents, strict=True):
        url, folder = own.file.path, own.file.path.split("/")[1]
        try:
            table = manifest.from_parquet(data)
        except (pa.ArrowException, OSError):
            raise check_ties.broken(f"{url} cannot be read") from None
        require(set(table["split"].unique().to_pylist()) <= {folder}, f"{url} has another split")
        tables.append(table)
    shown_rows = sum(map(len, tables))
    table = pa.concat_tables([*tables, *(part.table() for part in private)])
    names = pa.array([piece.name for piece in block.pieces], table["shard"].type)
    piece = pc.index_in(table["shard"], names).fill_null(0).to_numpy()
    sizes = np.array([p.stop - p.start for p in block.pieces])
    offsets = np.cumsum(sizes) - sizes - [p.start for p in block.pieces]
    index = offsets[piece] + table["row"].fill_null(-1).to_numpy()
    order = np.argsort(index, kind="stable")
    require(
        np.array_equal(index[order], np.arange(sizes.sum())),
        f"{name} lose or repeat a row",
    )
    split = pc.index_in(table["split"], pa.array(SPLITS)).to_numpy().astype(np.int8)
    return table.take(order), split[order], order >= shown_rows


def check_time(times: dict[str, tuple[int, int]], names: Sequence[str], gap: int) -> None:
    """Each of these splits or folds must end before the next begins, by more than the gap."""
    present = [name for name in names if name in times]
    for earlier, later in pairwise(present):
        require(times[earlier][1] + gap < times[later][0], f"{earlier} is not all before {later}")
