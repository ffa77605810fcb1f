"""Sets that a condition decides: their rows, and the time that they span."""

from typing import NamedTuple

from kinsplit.core.schema import NO_REASON, SPLITS
from kinsplit.stages.members import NEVER, MemberSource
from kinsplit.stages.sampling.placement import retired
from kinsplit.stages.sampling.pool import Candidates
from kinsplit.tables.columns.times import UNDATED


class FixedSet(NamedTuple):
    """The counts of a set that `--test-where` or `--validation-where` decides."""

    #: The rows that pass the condition and are not train-only, and those that can be in the set.
    named_rows: int
    rows: int
    first_time: int
    last_time: int


def survey(source: MemberSource, scope: Candidates) -> FixedSet:
    """Count one partition's part of the fixed set that `scope` names."""
    rows, rules, split = source.load(), scope.rules, SPLITS.index(scope.name)
    named = (rows.fixed == split) & ~rows.train_only
    stays = named & rows.counted & (rules.group_splits(rows) == split) & (rows.near <= split)
    stays &= (rows.bounds["limit"] >= split) & (rules.exclusions(rows) == NO_REASON)
    times = rows.time[scope.in_window(rows, stays & ~retired(rows))]
    span = int(times.min(initial=NEVER)), int(times.max(initial=UNDATED))
    return FixedSet(int(named.sum()), len(times), *span)


def combine(parts: list[FixedSet]) -> FixedSet:
    named, rows, first, last = zip(*parts, strict=True)
    return FixedSet(sum(named), sum(rows), min(first), max(last))
