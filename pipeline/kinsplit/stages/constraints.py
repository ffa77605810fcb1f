"""What a feature can ask of the stages. They know these constraints, and no feature."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

from kinsplit.engine import Ranges
from kinsplit.stages.members import RowSource

Source = TypeVar("Source", bound=RowSource)


class Exclusion(NamedTuple):
    """These rows are in no split, and count towards no size or class share."""

    #: One of `schema.REASONS`.
    reason: str
    #: For each partition, rows as `INDEX`.
    rows: Sequence[Ranges]

    def on(self, source: Source) -> Source:
        return replace(source, excluded=[*source.excluded, (self.reason, self.rows[source.number])])


class Bounds(NamedTuple):
    """Each row's split lies in a range. A job has at most one of these."""

    #: For each partition, a `BOUNDS` record for each row.
    urls: Sequence[str]

    def on(self, source: Source) -> Source:
        return replace(source, bounds_url=self.urls[source.number])


class Clearance(NamedTuple):
    """Rows whose bounds were not `clear` have been checked. Those that are barred must train."""

    #: For each partition, rows as `INDEX`. The barred ones are among the checked.
    checked: list[Ranges]
    barred: list[Ranges]

    def on(self, source: Source) -> Source:
        checked = [*source.checked_rows, *self.checked[source.number]]
        barred = [*source.barred_rows, *self.barred[source.number]]
        return replace(source, checked_rows=checked, barred_rows=barred)


Constraint = Exclusion | Bounds | Clearance


def constrained(sources: Sequence[Source], constraints: Sequence[Constraint]) -> list[Source]:
    """Return copies of the sources that apply these constraints when their rows are loaded."""
    for constraint in constraints:
        sources = [constraint.on(source) for source in sources]
    return list(sources)
