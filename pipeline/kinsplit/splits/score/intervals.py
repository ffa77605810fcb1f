"""Means whose errors are correlated within units, and their intervals.

The variance is the cluster-robust one of a ratio. A share gets Wilson's interval at its effective
size, which is made cautious where too few units have errors to show how those are correlated.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri, stdtr, stdtrit

from kinsplit.core.arrays import Array, Floats, Ints
from kinsplit.results.answers import Difference, Estimate

#: Below this share of errors, the effective size is drawn towards that of wholly correlated units,
#: until about this many units have errors. Both were chosen by simulation.
_RARE_SHARE, _TELLING_UNITS = 0.06, 20


class _Sums(NamedTuple):
    """For each stratum."""

    rows: Floats
    mean: Floats
    #: Of the mean: by units, which is NaN with a single one, and by rows.
    variance: Floats
    naive_variance: Floats
    #: Kish's effective number of units.
    units: Floats
    #: The lesser of the numbers of units with a value above 0, and with one below 1.
    telling_units: Floats


def _sums(x: Floats, weights: Floats, units: Ints, strata: Ints) -> _Sums:
    cells, cell = np.unique(strata * (units.max() + 1) + units, return_inverse=True)
    stratum = cells // (units.max() + 1)

    def by_unit(values: Array) -> Floats:
        return np.bincount(cell, values).astype(np.float64)

    def total(by_cell: Floats) -> Floats:
        return np.bincount(stratum, by_cell).astype(np.float64)

    size, rows = by_unit(weights), np.bincount(strata).astype(np.float64)
    weight, count = total(size), np.bincount(stratum)
    mean = total(by_unit(weights * x)) / weight
    off = x - mean[strata]
    variance = total(by_unit(weights * off) ** 2) / weight**2
    variance *= np.divide(count, count - 1, out=np.full(len(count), np.nan), where=count > 1)
    naive = total(by_unit(weights * off**2)) / weight / rows
    telling = np.minimum(*(total(np.sign(by_unit(mask))) for mask in (x > 0, x < 1)))
    return _Sums(rows, mean, variance, naive, weight**2 / total(size**2), telling)


def _effective_rows(sums: _Sums) -> Floats:
    is_known = sums.variance > 1e-30
    ratio = sums.rows * sums.naive_variance / np.where(is_known, sums.variance, 1)
    return np.where(is_known, np.minimum(ratio, sums.rows), sums.units)


def _t(sums: _Sums, confidence: float) -> Floats:
    return np.asarray(stdtrit(np.maximum(sums.units - 1, 1), (1 + confidence) / 2))


def _share_interval(sums: _Sums, confidence: float) -> tuple[Floats, Floats]:
    rare = np.clip(np.minimum(sums.mean, 1 - sums.mean), 0, 1)
    nearness = np.clip(1 - rare / _RARE_SHARE, 0, 1) * np.exp(-sums.telling_units / _TELLING_UNITS)
    caution = np.maximum(np.exp(-sums.telling_units), nearness)
    n = 1 / ((1 - caution) / np.maximum(_effective_rows(sums), sums.units) + caution / sums.units)
    # Where a unit's rows all agree, the variance follows from the share, and needs no t.
    span = 1 / sums.units - 1 / sums.rows
    estimated = np.clip((1 / sums.units - 1 / n) / np.maximum(span, 1e-12), 0, 1)
    z = ndtri((1 + confidence) / 2)
    z = z + (_t(sums, confidence) - z) * estimated
    centre = (rare + z * z / (2 * n)) / (1 + z * z / n)
    half = z * np.sqrt(rare * (1 - rare) / n + z * z / (4 * n * n)) / (1 + z * z / n)
    # Wilson's ends cover a rare share too seldom, and Clopper and Pearson's never do.
    errors = np.maximum(n * rare, 1e-9)
    exact_low = betaincinv(errors, n - errors + 1, (1 - confidence) / 2)
    exact_high = betaincinv(errors + 1, n - errors, (1 + confidence) / 2)
    low = np.clip(centre - half, 0, np.where(exact_low < _RARE_SHARE, exact_low * (rare > 0), rare))
    high = np.clip(centre + half, np.minimum(exact_high, _RARE_SHARE), 1)
    is_high = sums.mean > 0.5
    return np.where(is_high, 1 - high, low), np.where(is_high, 1 - low, high)


def _known(value: float) -> float | None:
    return None if np.isnan(value) else float(value)


def estimates(
    x: Floats, weights: Floats, units: Ints, strata: Ints, confidence: float, *, is_share: bool
) -> list[Estimate]:
    """Estimate the weighted mean of `x` in each stratum, with its interval.

    The four arrays have one entry a row. Units and strata are numbered from 0, strata without a
    gap. `is_share` says that `x` holds only zeros and ones.
    """
    sums = _sums(x, weights, units, strata)
    error = np.sqrt(sums.variance)
    half = _t(sums, confidence) * error
    ends = _share_interval(sums, confidence) if is_share else (sums.mean - half, sums.mean + half)
    columns = (sums.mean, error, np.sqrt(sums.naive_variance), *ends, _effective_rows(sums))
    return [
        Estimate(
            value=mean,
            standard_error=_known(spread),
            binomial_standard_error=naive,
            interval=None if np.isnan(first) else (first, last),
            effective_rows=effective,
        )
        for mean, spread, naive, first, last, effective in np.transpose(columns).tolist()
    ]


def difference(
    x: Floats, other: Floats, weights: Floats, units: Ints, confidence: float, *, is_share: bool
) -> Difference:
    """Compare two models' values for the same rows, by a paired t test on the units."""
    sums = _sums(x - other, weights, units, np.zeros(len(x), np.int64))
    mean, error, count = sums.mean.item(), sums.variance.item() ** 0.5, sums.units.item()
    half = _t(sums, confidence).item() * error
    if error < 1e-15 * max(abs(mean), 1e-100) or not error:
        # Every unit differs alike, which chance alone does only by the signs of all of them.
        p_value = min(1, 2 ** (1 - count)) if mean else 1.0
        half = (1 + abs(mean)) * (1 - ((1 - confidence) / 2) ** (1 / count)) if is_share else 0.0
    else:
        p_value = 2 * stdtr(max(count - 1, 1), -abs(mean) / error)
    limit = 1 if is_share else np.inf
    return Difference(
        other=float(np.average(other, weights=weights)),
        difference=mean,
        standard_error=_known(error),
        interval=None if np.isnan(half) else (max(mean - half, -limit), min(mean + half, limit)),
        p_value=_known(p_value),
    )
