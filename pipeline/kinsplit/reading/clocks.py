"""Signs that cameras' clocks were wrong: times in the future, and heaps at a factory date."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Ints, totals

_EPOCH = date(1970, 1, 1)
#: A heap has this many rows, and this many times those of a usual day around it.
_LEAST_ROWS, _LEAST_FACTOR = 5, 10
_AROUND_DAYS = 45
#: Spreadsheets' day zero, and the commonest factory dates as a zone to their west shows them.
_EVES = ("1899-12-30", "1899-12-31", "1969-12-31", "1979-12-31", "1999-12-31")


class Days(NamedTuple):
    """The rows on each day that has any, counted from 1970 and ascending."""

    day: Ints
    rows: Ints


class Doubts(NamedTuple):
    future_rows: int = 0
    last_day: str = ""
    #: The rows on each factory date that has a heap, largest first.
    heaps: Sequence[tuple[str, int]] = ()


def count(days: Ints) -> Days:
    return Days(*np.unique(days, return_counts=True))


def combine(parts: list[Days]) -> Days:
    day, index = np.unique(np.concatenate([own.day for own in parts]), return_inverse=True)
    return Days(day, totals(index, np.concatenate([own.rows for own in parts])))


def days_among(spellings: Iterable[str]) -> list[int]:
    """Those of the values that are a day, such as 2000-01-01."""
    days = []
    for text in spellings:
        with suppress(ValueError):
            days.append((date.fromisoformat(text) - _EPOCH).days)
    return days


def doubts(days: Days) -> Doubts:
    dates = days.day.astype("datetime64[D]")
    is_factory = (dates == dates.astype("datetime64[Y]")) | np.isin(days.day, days_among(_EVES))
    heaps = []
    # Where only the year is known, every date is the first of January.
    for n in np.flatnonzero(is_factory & (days.rows >= _LEAST_ROWS) & ~is_factory.all()):
        around = slice(*np.searchsorted(days.day, days.day[n] + [-_AROUND_DAYS, _AROUND_DAYS]))
        others = days.rows[around][~is_factory[around]]
        if not len(others) or days.rows[n] >= _LEAST_FACTOR * np.median(others):
            heaps.append((str(dates[n]), int(days.rows[n])))
    tomorrow = datetime.now(UTC).date() + timedelta(days=1)
    future_rows = int(days.rows[days.day > (tomorrow - _EPOCH).days].sum())
    last_day = str(dates[-1]) if len(dates) else ""
    return Doubts(future_rows, last_day, sorted(heaps, key=lambda heap: -heap[1]))
