"""Comparing some rows, or all, with every row, and counting each pair at its level."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array, Ints, Records, find, records, uniform
from kinsplit.assignment.rules import Lot, read_groups
from kinsplit.calibration import graph
from kinsplit.calibration.graph import EDGE
from kinsplit.groups import forest
from kinsplit.groups.forest import LINK
from kinsplit.groups.members import Grouped, Members
from kinsplit.kernel.exact import TOLERANCE
from kinsplit.output import examples
from kinsplit.reading.keys import KEYED
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal import stage as seal
from kinsplit.seal.stage import Coded, Terms
from kinsplit.search.fit import Fit

#: A row that was compared: its key group, and the lot by which it was drawn.
ASKED = np.dtype(
    [("position", np.int64), ("group", np.int64), ("rows", np.int64), ("lot", np.float64)]
)
#: With all rows compared, small batches leave more of the lower triangle out.
_TRIANGLE_ROWS = 4096
_HELD_EDGES = 2**18


class Scale(NamedTuple):
    """What is counted, and at which thresholds."""

    fit: Fit
    #: Ascending. A pair's level is the number of the last that it reaches.
    thresholds: list[float]
    seed: int
    label_column: int | None
    keys: int
    #: The edges that a sampled row keeps.
    neighbours: int

    def level(self, similarity: Array) -> Ints:
        return np.searchsorted(np.array(self.thresholds) - TOLERANCE, similarity, "right") - 1


class Ask(NamedTuple):
    """The rows to compare, and the least level of their pairs."""

    level: int
    #: The rows whose lot is below this. With 1, each pair is counted once.
    share: float = 0
    #: And the rows of these key groups.
    groups: Sequence[Parcel] = ()


class Survey(NamedTuple):
    #: By level: pairs, and for the label and then each key, those with two values and equal ones.
    counts: list[list[int]]
    #: `EDGE` records, sample links, and `ASKED` records.
    edges: list[Parcel]
    links: list[Parcel]
    asked: list[Parcel]


class _Part(NamedTuple):
    counts: Ints
    edges: Records
    links: Records


def survey(stage: Stage, scale: Scale, ask: Ask, blocks: Sequence[tuple[Grouped, Coded]]) -> Survey:
    jobs = [(*block, scale, ask) for block in blocks]
    asked, selected = map(flatten, zip(*stage.map("select", _select, jobs), strict=True))
    values = ("values", np.uint64, (1 + scale.keys,))
    query = seal.query_dtype(blocks[0][1].vectors, scale.fit, values)
    most = seal.batch_rows(stage.budget, query, exchange.count(selected), len(blocks))
    parts = exchange.batches(selected, min(most, _TRIANGLE_ROWS) if ask.share == 1 else most)
    batches = stage.map("gather", seal.gather, [(own, query) for own in parts]) or [[]]
    task = Task(stage.url("compare"), stage.budget)
    comparisons = [(task, *b, own, query, scale, ask) for own in batches for b in blocks]
    whole = stage.fold("compare", _compare, comparisons, partial(_combine, _thinning(scale, ask)))
    edges, links = (exchange.put(stage.new_url(), own) for own in whole[1:])
    return Survey(whole.counts.tolist(), edges, links, asked)


def _thinning(scale: Scale, ask: Ask) -> Callable[[list[Records]], Records]:
    return graph.strongest_forest if ask.share == 1 else partial(graph.nearest, scale.neighbours)


def _combine(thin: Callable[[list[Records]], Records], parts: list[_Part]) -> _Part:
    counts, edges, links = map(list, zip(*parts, strict=True))
    return _Part(np.sum(counts, axis=0), thin(edges), examples.some_pairs(links))


def _values(block: Grouped, rows: Members, scale: Scale) -> Array:
    """Hashes of each row's label and keys, or zero."""
    values = np.zeros((len(rows.tag), 1 + scale.keys), np.uint64)
    if scale.label_column is not None:
        values[:, 0] = rows.label_hashes(scale.label_column)
    keyed = exchange.load(block.source.files.keys, KEYED)
    # Rows with lists agree if they have the same values.
    cells = (keyed["position"] - block.source.block.start, 1 + keyed["key"])
    np.add.at(values, cells, keyed["hash"][:, 0])
    return values


def _select(
    task: Task, block: Grouped, coded: Coded, scale: Scale, ask: Ask
) -> tuple[list[Parcel], list[Parcel]]:
    members = block.load()
    lots = uniform(members.tag, scale.seed, Lot.SEAL)
    is_asked = (lots < ask.share) | find(read_groups(ask.groups), members.group)[1]
    own = {"group": members.group, "rows": members.group_rows, "lot": lots}
    asked = records(ASKED, position=block.source.block.positions, **own).compress(is_asked)
    rows, values = np.flatnonzero(is_asked & ~members.bad), _values(block, members, scale)
    queries = seal.queries_of(task, block, members, coded, scale.fit, rows, values=values)
    parcels = flatten(exchange.put(task.url(part[0]), some) for part, some in queries)
    return exchange.put(task.url("asked"), asked), parcels


def _compare(
    task: Task,
    block: Grouped,
    coded: Coded,
    batch: Sequence[Parcel],
    query: np.dtype[np.void],
    scale: Scale,
    ask: Ask,
) -> _Part:
    members, queries, thin = block.load(), exchange.load(batch, query), _thinning(scale, ask)
    positions, values, levels = (
        block.source.block.positions,
        _values(block, members, scale),
        len(scale.thresholds),
    )
    own, own_values, of = queries["position"].copy(), queries["values"].copy(), queries["of"].copy()
    skipped = members.bad | ((positions <= own.min(initial=2**62)) & (ask.share == 1))
    counts = np.zeros((levels, 1 + 2 * values.shape[1]), np.int64)
    edges, links, held = [np.empty(0, EDGE)], np.empty(0, LINK), 0
    terms = Terms(scale.fit, scale.thresholds[ask.level], 1)
    for start, batches in seal.pairs_with(task, coded, terms, queries, skipped, np.empty(0, INDEX)):
        for found in batches:
            rows, b, similarity = start + found.a, found.b, found.similarity
            is_new = positions[rows] > own[b] if ask.share == 1 else positions[rows] != own[b]
            rows, b, similarity = rows[is_new], b[is_new], similarity[is_new]
            level, ours, theirs = scale.level(similarity), own_values[b], values[rows]
            has_both = (ours != 0) & (theirs != 0)
            marks = [np.ones(len(b), bool), *has_both.T, *(has_both & (ours == theirs)).T]
            counts += np.transpose(
                [np.bincount(level[own_marks], None, levels) for own_marks in marks]
            )
            links = examples.some_pairs(
                [links, forest.pair_links(own[b], positions[rows], similarity)]
            )
            ends = {"u": of["group"][b], "u_rows": of["group_rows"][b], "v": members.group[rows]}
            new = records(
                EDGE,
                a=own[b],
                b=positions[rows],
                v_rows=members.group_rows[rows],
                level=level,
                **ends,
            )
            edges.append(new.compress(new["u"] != new["v"]))
            if (held := held + len(edges[-1])) > max(_HELD_EDGES, len(edges[0])):
                edges, held = [thin(edges)], 0
    return _Part(counts, thin(edges), links)
