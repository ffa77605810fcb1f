from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinsplit import InputError, Job, SettingsError
from kinsplit.config.tuning import Tuning
from kinsplit.tables.columns import times
from kinsplit.tables.columns.times import UNDATED

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
SECONDS = int(NOON.timestamp())
ROW_BY_ROW = Tuning(partition_rows=1)


def us(*parts, zone="UTC"):
    return int(datetime(*parts, tzinfo=ZoneInfo(zone)).timestamp()) * 10**6


def plainly(values, time_format=None, zone="UTC"):
    plain, loose = times.read(pa.array(values), time_format, zone)
    assert loose.null_count == len(plain)
    return plain.tolist()


@pytest.mark.parametrize(
    "array",
    [
        *(pa.array([NOON, None], pa.timestamp(unit)) for unit in ("s", "ms", "us", "ns")),
        pa.array([NOON, None], pa.timestamp("ms", "America/Lima")),
        pa.array([NOON, datetime(1, 1, 1, tzinfo=UTC)]),
        ["2024-03-01T12:00:00", ""],
        [" 2024-03-01 14:00:00+02:00 ", " "],
        ["2024-03-01 10:00:00 -0200", None],
        ["2024-03-01T12:00Z", "0000-00-00"],
        ["2024-03-01 12:00:00.000 UTC", "0001-01-01T00:00:00Z"],
        ["2024:03:01 12:00:00\0", "0000:00:00 00:00:00"],
        ["2024:03:01 13:00:00+01:00", "    :  :     :  :  "],
        ["2024/3/1 12:00", "0"],
        ["20240301_120000", "00000000"],
        [20240301120000, 0],
        ["1 Mar 2024 12:00", None],
        ["March 1, 2024 12:00 PM", None],
    ],
    ids=lambda array: str(array[0]),
)
def test_what_can_mean_only_one_time_is_read_and_zero_dates_are_undated(array):
    assert plainly(array) == [SECONDS * 10**6, UNDATED]


@pytest.mark.parametrize("day", [NOON.date(), "2024-03-01", "20240301", 20240301, 20240301.0])
@pytest.mark.parametrize("zone", ["UTC", "Asia/Tokyo"])
def test_a_date_is_its_midnight_in_the_zone(day, zone):
    assert plainly([day], zone=zone) == [us(2024, 3, 1, zone=zone)]


def test_the_zone_applies_only_to_times_without_one():
    zone, naive = "America/New_York", NOON.replace(tzinfo=None)
    for value in (naive, str(naive), "2024:03:01 12:00:00"):
        assert plainly([value], zone=zone) == [us(2024, 3, 1, 12, zone=zone)]
    for value in (NOON, str(NOON)):
        assert plainly([value], zone=zone) == [SECONDS * 10**6]


@pytest.mark.parametrize("text", ["2024-11-03 01:30", "2024-03-10 02:30"])
def test_a_cutoff_and_a_row_agree_where_the_clocks_change(text):
    job = Job(metadata="m", output="o", time="t", test_from=text, time_zone="America/New_York")
    assert plainly([text], zone=job.time_zone) == [job.test_from.timestamp() * 10**6]


def test_sparks_int96_times_are_utc_in_any_zone(read, tmp_path):
    table = pa.table({"id": [1, 2], "t": [NOON, datetime(1500, 1, 1, tzinfo=UTC)]})
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(table, tmp_path / "t.parquet", **options)
    found = read(tmp_path / "t.parquet", time="t", time_zone="Asia/Tokyo")
    assert found["time"] == [SECONDS * 10**6, us(1500, 1, 1)]


@pytest.mark.parametrize(
    ("values", "time_format", "expected"),
    [
        (["01/02/2024", "13/02/2024 08:00"], None, [us(2024, 2, 1), us(2024, 2, 13, 8)]),
        (["01/02/2024", "1/13/2024 8:00 PM"], None, [us(2024, 1, 2), us(2024, 1, 13, 20)]),
        (["01.02.2024", "2024-05-06"], "%d.%m.%Y", [us(2024, 2, 1), us(2024, 5, 6)]),
        (["01-02-03", "0"], "%y-%m-%d", [us(2001, 2, 3), None]),
        ([SECONDS, 0], None, [SECONDS * 10**6, None]),
        ([SECONDS + 0.25, np.nan], None, [SECONDS * 10**6 + 250_000, None]),
        ([str(SECONDS * 1000), ""], None, [SECONDS * 10**6, None]),
        ([SECONDS * 10**9, None], None, [SECONDS * 10**6, None]),
        ([20240301, -5], "s", [20240301 * 10**6, -5 * 10**6]),
        ([SECONDS, 7], "ms", [SECONDS * 1000, 7000]),
    ],
)
def test_loose_times_are_settled_by_the_whole_corpus_or_the_flag(
    read, saved, values, time_format, expected
):
    path = saved({"id": [1, 2], "t": values})
    assert read(path, ROW_BY_ROW, time="t", time_format=time_format)["time"] == expected


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["01/02/2024 10:30"] * 2, "row 0.*day first or as month first.*'%d/%m/%Y %H:%M'"),
        (["13/02/2024", "02/13/2024"], "row 1.*not in the form of the others"),
        (["2024-01-01", "01-02-03"], "row 1.*--time-format '%d-%m-%y'"),
        ([45352, 45353], "row 0.*--time-format s, ms"),
        ([SECONDS, SECONDS * 1000], "row 1.*--time-format s, ms"),
        ([2017010112] * 2, "can be read as s or as %Y%m%d%H"),
        (["2024-01-01", "2024-13-01"], "row 1.*'2024-13-01' is not a time"),
        (["2024-01-01", "infinity"], "row 1.*--missing"),
        (["2024-01-01", "2024-01-01 10:00:00 CST"], "row 1"),
        (["2024-01-01", "1 Mar 24"], "row 1"),
        (["2024-01-01", "0024-03-01"], "row 1"),
        (pa.array([0, 2**40], pa.timestamp("s")), "row 1.*outside the years"),
    ],
)
def test_other_times_are_refused_not_guessed(read, saved, values, message):
    with pytest.raises(InputError, match=message):
        read(saved({"id": [1, 2], "t": values}), ROW_BY_ROW, time="t")


def test_a_format_that_does_not_fit_is_named(read, saved):
    path = saved("id,t\n1,2024-13-01\n2,2024-01-13\n")
    with pytest.raises(InputError, match=r"row 1.*does not fit --time-format"):
        read(path, time="t", time_format="%Y-%d-%m")
    with pytest.raises(SettingsError, match="--time-format"):
        read(path, time="t", time_format="%Y %Q")


def test_a_two_digit_year_is_not_taken_for_the_first_century(read, saved):
    path = saved("id,t\n1,05/03/2024\n2,13/02/24\n")
    with pytest.raises(InputError, match=r"row 1.*does not fit --time-format"):
        read(path, time="t", time_format="%d/%m/%Y")
    with pytest.raises(InputError, match="outside the years 1000 to 9999"):
        read(saved("id,t\n1,13/02/24\n"), time="u", derive="u=t::date")


@pytest.mark.parametrize("spelling", ["2024-01-{}", "{}.01.2024"])
def test_a_filtered_row_has_no_time_however_it_is_spelled(read, saved, spelling):
    path = saved(f"id,t\n1,{spelling.format(13)}\n2,{spelling.format(14)}\n")
    assert read(path, time="t", where="id = 1")["time"] == [us(2024, 1, 13), None]


def test_the_cast_that_the_docs_advise_keeps_offsets(read, saved):
    path = saved(
        "id,t\n1,2024-03-01T12:00:00+09:00\n2,2024-03-01T03:00:00Z\n3,2024-03-01 12:00:00\n"
    )
    found = read(path, time="u", derive="u=t::timestamptz", time_zone="Asia/Tokyo")
    assert found["time"] == [us(2024, 3, 1, 3)] * 3


def test_a_bad_time_may_be_filtered_or_declared_missing(read, saved):
    path = saved("id,t\n1,2024-01-01\n2,soon\n")
    for settings in ({"where": "id = 1"}, {"missing": "soon"}):
        assert read(path, time="t", **settings)["time"] == [us(2024, 1, 1), None]
