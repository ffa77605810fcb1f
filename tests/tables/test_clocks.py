"""Times in the future, and on cameras' reset dates."""

import os
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pytest

from kinsplit.tables.columns import clocks
from tests import corpora

WRITTEN = np.datetime64("2030-06-01").astype(int)


def days(first, end=None, unit="D", rows=3):
    dates = np.arange(first, end, dtype=f"datetime64[{unit}]") if end else [first]
    return np.repeat(np.array(dates, "datetime64[D]").astype(np.int64), rows)


USUAL = days("2020-02-01", "2022-06-01")


def undated(times, written=WRITTEN):
    doubts = clocks.anomalies(clocks.count(times), written)
    found = np.zeros(len(times), bool)
    for first, last in doubts.undated_days:
        found |= (times >= first) & (times <= last)
    assert found.sum() == doubts.undated_rows
    return found


@pytest.mark.parametrize(
    "wrong",
    [
        days("2099-06-01"),
        days("9999-12-31"),
        days("2030-06-02", "2030-07-01"),
        days("1970-01-01", rows=1),
        days("1969-12-31"),
        days("1899-12-30"),
        days("2000-01-01", "2000-03-01"),
        days("2012-01-01", rows=5),
    ],
)
def test_a_minority_of_wrong_times_is_undated(wrong):
    found = undated(np.concatenate([USUAL, wrong]))
    assert np.flatnonzero(found).tolist() == list(range(len(USUAL), len(found)))


def test_a_heap_among_real_times_takes_only_its_day():
    times = np.concatenate([USUAL, days("2021-01-01", rows=40)])
    assert np.array_equal(undated(times), times == days("2021-01-01")[0])


@pytest.mark.parametrize(
    "right",
    [
        *(days("1999", "2005", unit, 50) for unit in "YMD"),
        days("1999", "2005", "M", 50).reshape(-1, 150)[:, :50].ravel(),
        days("2000-01-01", "2000-09-01"),
        days("2000-01-01", "2003-01-01"),
        np.concatenate([USUAL, days("2021-01-01", rows=12)]),
        np.concatenate([USUAL, days("2030-03-01", "2030-06-02")]),
        np.concatenate([days("1985-03-01", "1990-01-01"), days("2026-03-01", "2026-04-01")]),
        days("2110-03-01", "2120-03-01"),
        np.concatenate([USUAL, days("2000-01-01", rows=len(USUAL))]),
    ],
)
def test_coarse_late_and_shifted_times_and_a_majority_stay(right):
    assert not undated(right).any()


def test_a_far_future_does_not_depend_on_when_the_shards_were_written():
    times = np.concatenate([USUAL, days("2099-06-01")])
    assert undated(times, days("2200-01-01")[0]).sum() == 3


def test_the_last_moment_of_all_is_undated_east_of_utc_too(read, saved):
    path = saved("id,t\n1,2024-01-02\n2,2024-01-03\n3,9999-12-31 23:59:59Z\n")
    assert read(path, time="t", time_zone="Asia/Tokyo")["time"][2] is None


def test_the_present_is_when_the_shards_were_written(split, tmp_path):
    taken = [date(2027, 12, 1) + timedelta(n // 6) for n in range(600)]
    taken += [date(2000, 1, 1)] * 30 + [date(2029, 1, 5)] * 2
    corpus = corpora.write(tmp_path, taken=[f"{day:%Y:%m:%d} 00:10:00" for day in taken])
    settings = {"time": "taken", "time_zone": "Asia/Tokyo"}

    def written_in(year, **more):
        for path in tmp_path.glob("metadata/*"):
            os.utime(path, (datetime(year, 6, 1, tzinfo=UTC).timestamp(),) * 2)
        return split(corpus, **settings, **more, independent=True)

    result = written_in(2028)
    assert np.flatnonzero(result["reason"] == "undated").tolist() == list(range(600, 632))
    assert result.report.inputs.wrong_times == result.manifest["time"].null_count == 32
    assert (
        "2 rows have a 'taken' in the future, up to 2029-01-05" in result.warnings["future_times"]
    )
    assert "30 from 2000-01-01" in result.warnings["factory_dates"]
    assert written_in(2029).report.excluded["undated"] == 30
    trusted = written_in(2028, trust_times=True)
    assert not trusted.manifest["time"].null_count
    assert not trusted.warnings.keys() & {"future_times", "factory_dates"}
