"""Intervals against SciPy, and their coverage in simulation."""

import numpy as np
import pytest
from scipy import stats

import kinsplit
from kinsplit.splits.score import intervals
from tests.bench.coverage import covered


@pytest.mark.parametrize("accuracy", [0.6, 0.75, 0.9])
@pytest.mark.parametrize(
    ("groups", "rows", "correlation"), [(40, 10, 0), (40, 10, 0.3), (40, 10, 1), (200, 1, 0)]
)
def test_the_interval_covers_as_it_says(groups, rows, correlation, accuracy):
    assert 0.93 <= covered(groups, rows, correlation, accuracy) <= 0.97


@pytest.mark.parametrize("accuracy", [0.01, 0.97, 0.995])
@pytest.mark.parametrize("correlation", [0, 0.3, 1])
def test_near_the_ends_it_errs_on_the_wide_side(correlation, accuracy):
    assert covered(40, 10, correlation, accuracy, 3000) >= 0.95


@pytest.mark.parametrize("rows", [40, 137, 400])
def test_single_rows_near_the_ends_are_covered_at_every_accuracy(rows):
    """Each number of errors is a stratum, so that coverage is a binomial sum."""
    errors, row = np.divmod(np.arange((rows + 1) * rows), rows)
    found = intervals.estimates(
        (row >= errors) * 1.0, np.ones(len(row)), row, errors, 0.95, is_share=True
    )
    low, high = np.array([one.interval for one in found]).T
    accuracy = np.linspace(0.941, 0.9999, 300)[:, None]
    chances = stats.binom.pmf(np.arange(rows + 1), rows, 1 - accuracy)
    assert (chances * ((low <= accuracy) & (accuracy <= high))).sum(axis=1).min() >= 0.95


def test_single_rows_get_wilsons_interval():
    x, zeros = (np.arange(500) < 400) * 1.0, np.zeros(500, int)
    [estimate] = intervals.estimates(x, np.ones(500), np.arange(500), zeros, 0.9, is_share=True)
    assert estimate.interval == pytest.approx(
        stats.binomtest(400, 500).proportion_ci(0.9, "wilson"), abs=1e-4
    )


def test_equal_groups_get_the_t_test_of_their_means():
    x, other = np.random.default_rng(0).normal(size=(2, 30, 4)) + np.arange(30)[:, None] / 9
    arguments = (np.ones(120), np.arange(120) // 4)
    [estimate] = intervals.estimates(
        x.ravel(), *arguments, np.zeros(120, int), 0.95, is_share=False
    )
    assert estimate.interval == pytest.approx(
        stats.ttest_1samp(x.mean(axis=1), 0).confidence_interval()
    )
    estimate = intervals.difference(x.ravel(), other.ravel(), *arguments, 0.95, is_share=False)
    test = stats.ttest_rel(x.mean(axis=1), other.mean(axis=1))
    assert (estimate.p_value, *estimate.interval) == pytest.approx(
        (test.pvalue, *test.confidence_interval())
    )


def test_models_that_never_differ_and_a_single_unit():
    ones, units = np.ones(50), np.arange(50)
    paired = intervals.difference(ones, ones, ones, units, 0.95, is_share=True)
    assert paired.p_value == 1
    assert paired.interval[0] < 0 < paired.interval[1]
    assert intervals.difference(ones, ones * 0, ones, units, 0.95, is_share=True).p_value < 1e-9
    paired = intervals.difference(ones, units * 1.0, ones, units * 0, 0.95, is_share=False)
    assert paired.interval is paired.p_value is paired.standard_error is None


@pytest.mark.parametrize(
    ("settings", "rows", "half_width"),
    [
        ({}, 3458, 0.01),
        ({"half_width": 0.005}, 13_830, 0.005),
        ({"expected_accuracy": 0.99}, 381, 0.01),
        ({"metric_sd": 20, "half_width": 1}, 1537, 1),
        ({"test_size": 10_000}, 10_000, 0.00588),
        ({"test_size": 400, "metric_sd": 1e6, "group_rows": 4}, 100, 196_000),
    ],
)
def test_the_size_formula(settings, rows, half_width):
    sized = kinsplit.size(**settings)
    assert (sized.effective_rows, sized.half_width) == (rows, pytest.approx(half_width, rel=1e-3))


@pytest.mark.parametrize(
    "settings", [{"test_size": 0.2}, {"half_width": 2}, {"test_size": 9, "half_width": 0.1}]
)
def test_a_size_that_means_nothing_is_refused(settings):
    with pytest.raises(kinsplit.SettingsError):
        kinsplit.size(**settings)
