"""Each threshold's figures from a survey, and the threshold to suggest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kinsplit.arrays import Ints, Records, records
from kinsplit.calibration.graph import Graph
from kinsplit.inspection_reports import Threshold
from kinsplit.output import examples
from kinsplit.output.examples import MEMBER

#: Chains may put this share of the usable rows into giants, besides what keys and copies do.
_MOST_CHAINED = 0.01
_FROM_SURVEY = [
    *("pairs", "grouped_share", "largest_group", "giant_share"),
    *("label_agreement", "key_agreement"),
]


class Surveyed(NamedTuple):
    """A survey, from its least level up."""

    level: int
    counts: Ints
    graph: Graph
    #: The `ASKED` records of a sample, and of those in it whose groups were followed. Else None.
    sample: tuple[Records, Records] | None


class Whole(NamedTuple):
    thresholds: Sequence[float]
    keys: Sequence[str]
    #: How many of the groups that keys alone make have each size.
    sizes: Mapping[int, int]
    most_rows: int

    @property
    def rows(self) -> int:
        return sum(size * count for size, count in self.sizes.items())

    def rows_above(self, least: int) -> int:
        return sum(size * count for size, count in self.sizes.items() if size > least)


def by_level(whole: Whole, own: Surveyed) -> dict[int, dict[str, Any]]:
    graph, found, columns = own.graph, {}, 1 + len(whole.keys)
    for level, _, rows in graph.levels(len(whole.thresholds)):
        pairs, *counts = own.counts[level:].sum(axis=0).tolist()
        shares = [
            equal / both if both else None
            for both, equal in zip(counts, counts[columns:], strict=False)
        ]
        if own.sample:
            asked, seeds = (graph.sizes_of(s["group"], s["rows"].copy(), rows) for s in own.sample)
            pairs = round(pairs * whole.rows / max(1, len(asked)) / 2)
            grouped, giant = (
                np.sum(s > n) / max(1, len(s)) for s, n in ((asked, 1), (seeds, whole.most_rows))
            )
        else:
            grouped, giant = (
                (whole.rows_above(n) + graph.rows[(rows > n) & (graph.rows <= n)].sum())
                / whole.rows
                for n in (1, whole.most_rows)
            )
        found[level] = {
            "threshold": whole.thresholds[level],
            "pairs": pairs,
            "grouped_share": grouped,
            "largest_group": max(int(rows.max(initial=0)), *whole.sizes),
            "giant_share": giant,
            "label_agreement": shares[0],
            "key_agreement": dict(zip(whole.keys, shares[1:], strict=True)),
            "estimated": _FROM_SURVEY * bool(own.sample),
        }
    return {level: fields for level, fields in found.items() if level >= own.level}


def with_known(
    levels: Mapping[int, dict[str, Any]], known: Sequence[int], is_sample: bool
) -> list[Threshold]:
    """`known` is as `known.levels` gives it."""
    found = []
    for level, fields in sorted(levels.items()):
        count = sum(known[level + 1 :]) if sum(known) else None
        recall = None if count is None else count / sum(known)
        marks = fields["estimated"] + ["known_found", "known_recall"] * is_sample
        found.append(
            Threshold(**fields | {"estimated": marks}, known_found=count, known_recall=recall)
        )
    return found


def suggestion(
    rows: Sequence[Threshold], most_rows: int, usable_share: float
) -> tuple[int | None, str]:
    """The lowest threshold above the point where groups chain into giants, and why."""
    if not usable_share:
        return None, "No vector is usable. Embed the images again."
    # Keys and copies make giants that no threshold breaks.
    base = rows[-1].giant_share
    if base > 0.5:
        return None, (
            f"Even at a cosine of 1, {base:.0%} of the rows are in groups of over {most_rows:,} "
            "rows. Check the keys and the vectors for placeholders, or raise --max-group-rows."
        )
    chained = [
        n for n, own in enumerate(rows) if own.giant_share > base + _MOST_CHAINED * usable_share
    ]
    own = rows[level := max(chained, default=-1) + 1]
    if own.threshold == 1:
        return None, (
            f"Groups chain into giants at every threshold below 1: at {rows[level - 1].threshold:g}"
            f" they hold {rows[level - 1].giant_share:.0%} of the rows. Subtract the vectors' "
            "mean, or use a model that tells these images apart."
        )
    about = "about " * ("giant_share" in own.estimated)
    reason = (
        f"Groups do not chain into giants down to {own.threshold:g}, the lowest threshold shown. "
        "Lower --min-threshold to find where they do."
    )
    if level:
        below = rows[level - 1]
        reason = (
            f"Below {own.threshold:g}, groups chain into giants of over {most_rows:,} rows: they "
            f"hold {about}{below.giant_share:.1%} of the rows at {below.threshold:g}, against "
            f"{own.giant_share:.1%} at {own.threshold:g}."
        )
    facts = [f"{about}{own.grouped_share:.1%} of the rows are in groups"]
    if own.label_agreement is not None:
        facts.append(f"{own.label_agreement:.1%} of the pairs agree on the label")
    if own.known_recall is not None:
        facts.append(f"{own.known_recall:.1%} of the known pairs are found")
    return level, f"{reason} At {own.threshold:g}, {', '.join(facts)}."


def groups_at(whole: Whole, own: Surveyed, level: int) -> tuple[Records, dict[int, int]]:
    """`MEMBER` records of the largest groups that pairs make, and all groups' sizes if known."""
    graph = own.graph
    _, roots, rows = next(at for at in graph.levels(len(whole.thresholds)) if at[0] == level)
    members = records(
        MEMBER, position=graph.positions, order=graph.nodes, group=graph.nodes[roots], rows=rows
    )
    sizes = Counter(whole.sizes)
    sizes.update(rows[roots == np.arange(len(roots))].tolist())
    sizes.subtract(graph.rows.tolist())
    return examples.largest([members.compress(rows > graph.rows)]), {} if own.sample else +sizes
