"""`--min-per-class`: the groups that a set takes first, so that no class has too few rows."""

import math

import numpy as np

from kinsplit.config.job import Job
from kinsplit.core.arrays import (
    Ints,
    Records,
    find,
    records,
    run_heads,
    run_starts,
    sum_before,
    totals,
)
from kinsplit.core.errors import SettingsError
from kinsplit.stages.members import MemberSource
from kinsplit.stages.sampling.assignment import Salt
from kinsplit.stages.sampling.class_counts import Shares
from kinsplit.stages.sampling.pool import Candidates
from kinsplit.stages.sampling.sizing import SizeTarget

#: The rows that a candidate group has of a class.
_ENTRY = np.dtype(
    [("class", np.uint64), ("random_key", np.float64), ("group", np.int64), ("rows", np.int64)]
)


def with_rare_rows(
    job: Job, needs: dict[str, SizeTarget], shares: Shares, labelled_rows: int, limit: int
) -> dict[str, SizeTarget]:
    """Return the needs, with the effective sizes raised by the rows that rare classes add.

    Rows beyond a class's share add little to a weighted score, so they come on top. Raises
    `SettingsError` if the minimum of all classes together is over `limit` rows.
    """
    if not (minimum := job.min_per_class):
        return needs
    share = shares.share[shares.column == job.label_column]
    if min(minimum * len(share), labelled_rows) > limit:
        raise SettingsError(
            f"--min-per-class {minimum:,} asks for {minimum * len(share):,} rows in each set, and "
            f"the limit is {limit:,}. Lower it, or merge classes."
        )
    possible, result = np.minimum(minimum, share * labelled_rows), dict(needs)
    for name, need in needs.items():
        if need.effective:
            more = np.maximum(possible - share * need.effective, 0).sum()
            result[name] = need._replace(effective=need.effective + math.ceil(more))
    return result


def sample(source: MemberSource, scope: Candidates, column: int, max_groups: int) -> Records:
    """Return up to `max_groups` random candidates of each class in one partition."""
    rows, chosen = scope.select(source)
    groups = rows.group[chosen]
    random_keys = scope.rules.random_keys(groups, Salt.RARE, scope.name)
    entries = records(_ENTRY, group=groups, random_key=random_keys, rows=1)
    entries["class"] = rows.classes[chosen, column]
    return combine(max_groups, [entries])


def combine(max_groups: int, parts: list[Records]) -> Records:
    """Merge samples, and return each class's `max_groups` groups with the lowest random keys."""
    entries = np.concatenate(parts)
    entries = entries.take(np.lexsort((entries["group"], entries["random_key"], entries["class"])))
    merged = entries.take(starts := run_starts(entries["class"], entries["group"]))
    merged["rows"] = np.add.reduceat(entries["rows"], starts)
    return merged.compress(np.arange(len(merged)) - run_heads(merged["class"]) < max_groups)


def choose(
    entries: Records, standing: Records, minimum: int, *, is_shared: bool
) -> tuple[Ints, Ints]:
    """Return the groups that give each class `minimum` rows, and those to spare for the next set.

    `entries` come from `combine`, and the set's `standing` rows count towards the minimum. Nothing
    is spared unless the candidates are shared with a next set.
    """
    if is_shared:
        # Where the random order would leave the next set too few rows, the largest groups go first.
        rows, heads = entries["rows"], run_heads(entries["class"])
        is_left = sum_before(entries["class"], rows) >= minimum
        is_scarce = totals(heads, rows * is_left)[heads] < minimum
        entries = entries.take(np.lexsort((-rows * is_scarce, heads)))
    classes, rows, heads = entries["class"], entries["rows"], run_heads(entries["class"])
    index, is_sampled = find(classes, standing["class"])
    held = totals(index[is_sampled], standing["count"][is_sampled], len(entries))[heads]
    before = sum_before(classes, rows)
    is_taken = held + before < minimum
    if not is_shared:
        return np.unique(entries["group"][is_taken]), entries["group"][:0]
    # However few rows a class has, the next set gets some, if there are two groups.
    half = totals(heads, rows)[heads] / 2
    is_last = np.arange(len(heads)) - heads == np.bincount(heads)[heads] - 1
    is_taken &= (before == 0) | ((before < half) & ~is_last)
    is_spared = ~is_taken & (sum_before(classes, rows * ~is_taken) < minimum)
    taken = np.unique(entries["group"][is_taken])
    return taken, np.setdiff1d(entries["group"][is_spared], taken)
