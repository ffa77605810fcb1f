"""How large a held-out set must be, and how precise a given one is."""

import math
from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np

from kinsplit.config.commands import SizeSettings
from kinsplit.config.job import Job
from kinsplit.core.arrays import Array
from kinsplit.core.errors import UnsplittableError

Number = TypeVar("Number", float, Array)
_MIN_GROUP_LIMIT = 100
#: A given size counts as met within this share of it.
MAX_SIZE_ERROR = 0.05


def _z_squared_variance(job: Job | SizeSettings) -> float:
    z = NormalDist().inv_cdf((1 + job.confidence) / 2)
    if job.metric_sd:
        return (z * job.metric_sd) ** 2
    return z * z * job.expected_accuracy * (1 - job.expected_accuracy)


def required_rows(job: Job | SizeSettings) -> int:
    """Return the effective rows that the job's margin of error h needs: z² S² / h², rounded up.

    S is `--metric-sd`. Without it, an accuracy a has S² = a (1 - a).
    """
    return math.ceil(_z_squared_variance(job) / job.half_width**2)


def half_width(job: Job | SizeSettings, effective_rows: float) -> float:
    """Return a score's margin of error on this many effective rows, at the job's confidence."""
    return math.sqrt(_z_squared_variance(job) / effective_rows)


def design_effect(rows: Number, squares: Number, correlation: float) -> Number:
    """Return the rows that are worth one independent row: 1 + (Σm²/Σm - 1) * correlation.

    The groups have m rows each, `rows` is Σm and `squares` is Σm².
    """
    return 1 + (squares / rows - 1) * correlation


def group_limit(job: Job, sizes: Mapping[int, int]) -> int:
    """Return the maximum rows of a held-out group, given how many groups have each size.

    It is `--max-group-rows`, or else the 99th percentile of the sizes but at least 100.
    """
    if job.max_group_rows:
        return job.max_group_rows
    ascending = sorted(sizes)
    below = np.cumsum([sizes[size] for size in ascending])
    percentile = ascending[np.searchsorted(below, 99 * (below[-1] - 1) // 100, "right")]
    return max(_MIN_GROUP_LIMIT, percentile)


class SizeTarget(NamedTuple):
    """The size asked of one set: `rows`, or else `effective` rows within at most `rows`."""

    rows: int
    effective: int | None
    correlation: float
    #: Whether `rows` is below the cap because the other set's given size leaves so little.
    is_rest: bool = False
    #: The rows that the set has from an earlier split, and the squares of their groups' sizes.
    standing_rows: int = 0
    standing_squares: int = 0
    #: With this many standing rows, it takes no more.
    enough_rows: int | None = None

    @property
    def max_new_rows(self) -> int:
        """The maximum that may be drawn on top of the standing rows: 0 if those are enough."""
        if self.effective and self.standing_rows:
            effect = design_effect(self.standing_rows, self.standing_squares, self.correlation)
            if self.standing_rows >= self.effective * effect * (1 - 1e-9):
                return 0
        is_enough = self.standing_rows >= min(self.rows, self.enough_rows or self.rows)
        return 0 if is_enough else self.rows - self.standing_rows

    def target(self, rows: float, squares: float) -> int:
        """Return the rows to draw from groups with these sums of sizes and of squared sizes."""
        if self.effective is None or not rows:
            return self.max_new_rows
        alone = self.effective * design_effect(rows, squares, self.correlation)
        # The total t has t / design effect = n where t² - alone t - excess = 0.
        excess = self.standing_squares - self.standing_rows * squares / rows
        excess *= self.effective * self.correlation
        total = (alone + math.sqrt(max(0, alone**2 + 4 * excess))) / 2
        return min(self.max_new_rows, max(1, math.ceil(total - self.standing_rows - 1e-9)))

    def at_most(self, rows: int) -> "SizeTarget":
        """Return the same target with a cap of `rows`, or of one row if that is more."""
        return self._replace(rows=max(1, min(self.rows, rows)))


def size_targets(job: Job, labelled_rows: int) -> dict[str, SizeTarget]:
    """Return the size target of each set that is drawn, test first.

    Raises `UnsplittableError` if the given sizes leave no labelled row to train.
    """
    sizes = {name: getattr(job, f"{name}_size") for name in job.drawn_sets}
    given = {
        name: size if isinstance(size, int) else max(1, round(size * labelled_rows))
        for name, size in sizes.items()
        if size
    }
    if sum(given.values()) >= labelled_rows:
        flags = " and ".join(f"--{name}-size" for name in given)
        raise UnsplittableError(
            f"{sum(given.values()):,} rows are asked for by {flags}, and the corpus has "
            f"{labelled_rows:,} that count. Ask for fewer, to leave some to train."
        )
    # Beside a large given size, the formula leaves train as much as it takes.
    cap = int(job.max_held_out_share * labelled_rows + 1e-9)
    rest = (labelled_rows - sum(given.values())) // 2
    formula = SizeTarget(
        max(1, min(cap, rest)), required_rows(job), job.group_correlation, rest < cap
    )
    return {
        name: formula if size is None else SizeTarget(given[name], None, job.group_correlation)
        for name, size in sizes.items()
    }
