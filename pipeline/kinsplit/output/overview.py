"""What the page draws besides the figures: the timeline, the curve, group sizes and examples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Ints, Records
from kinsplit.assignment.rules import SPLITS
from kinsplit.groups.forest import BY_PAIR, LINK
from kinsplit.groups.members import Grouped
from kinsplit.output import examples
from kinsplit.output.examples import Placing, Rows
from kinsplit.reading.times import UNDATED, moment
from kinsplit.report import Examples, Step, Timeline
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage

_TIME_BINS = 120


class Overview(NamedTuple):
    examples: Examples
    timeline: Timeline | None
    #: The pairs among the links, by hundredths of the cosine.
    pair_counts: list[int]


def survey(
    stage: Stage, rows: Rows, links: Sequence[Parcel], times: dict[str, tuple[int, int]]
) -> Overview:
    """`times` has the first and the last time of each split."""
    edges = np.empty(0, np.int64)
    if ends := exchange.flatten(times.values()):
        first, width = min(ends), (max(ends) - min(ends)) // _TIME_BINS + 1
        edges = first + width * np.arange(_TIME_BINS + 1)
    jobs = [(block, rows.place, edges) for block in rows.blocks]
    members, dated = stage.fold("rows", _in_block, jobs, _of_blocks)
    batches = exchange.batches(links, stage.budget.task_bytes // (2 * LINK.itemsize))
    pairs, counts = stage.fold("pairs", _in_links, [(own,) for own in ([], *batches)], _of_links)
    timeline = None
    if len(edges):
        by_split = {
            name: own.tolist() for name, own in zip(SPLITS, dated, strict=True) if own.any()
        }
        timeline = Timeline(
            edges=[*map(moment, np.minimum(edges, max(ends)).tolist())], rows=by_split
        )
    return Overview(examples.describe(stage, rows, pairs, members), timeline, counts.tolist())


def _in_block(block: Grouped, place: Placing, edges: Ints) -> tuple[Records, Ints]:
    rows, counts = block.load(), np.zeros((len(SPLITS), _TIME_BINS), np.int64)
    if len(edges):
        shown = (rows.time != UNDATED) & (rows.time >= edges[0]) & (rows.time < edges[-1])
        bins = (rows.time[shown] - edges[0]) // (edges[1] - edges[0])
        np.add.at(counts, (place(rows)[0][shown], bins), 1)
    return examples.members_of(block, rows), counts


def _of_blocks(parts: list[tuple[Records, Ints]]) -> tuple[Records, Ints]:
    return examples.largest([own for own, _ in parts]), np.sum([own for _, own in parts], axis=0)


def _in_links(parcels: Sequence[Parcel]) -> tuple[Records, Ints]:
    links = exchange.load(parcels, LINK)
    return examples.some_pairs([links]), pair_counts(links)


def _of_links(parts: list[tuple[Records, Ints]]) -> tuple[Records, Ints]:
    return examples.some_pairs([own for own, _ in parts]), np.sum([own for _, own in parts], axis=0)


def pair_counts(links: Records) -> Ints:
    steps = examples.hundredths(links["similarity"][links["key"] == BY_PAIR])
    return np.bincount(steps, minlength=101)


def curve(counts: Sequence[int], threshold: float | None) -> list[Step]:
    """From counts by hundredths, those that reach the threshold and each hundredth above it."""
    if threshold is None:
        return []
    above = range(int(examples.hundredths(np.array(threshold))) + 1, len(counts))
    steps = [Step(threshold=n / 100, count=sum(counts[n:])) for n in above]
    return [Step(threshold=threshold, count=sum(counts)), *steps]


def group_sizes(sizes: Mapping[int, int]) -> dict[int, int]:
    """From how many groups have each size."""
    rows: Counter[int] = Counter()
    for size, count in sizes.items():
        rows[1 << (size - 1).bit_length()] += size * count
    return dict(sorted(rows.items()))
