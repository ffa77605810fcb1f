"""The fixed-point loop: seal some rows, join the groups that their missed pairs tie, and repeat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kinsplit.core.arrays import Records, flatten
from kinsplit.engine import Loop, Ranges, Task
from kinsplit.stages.components import merge
from kinsplit.stages.components.grouping import Grouping, group_rows
from kinsplit.stages.members import MemberSource, RowSource, with_groups


class Misses(NamedTuple):
    """Enough of the pairs that the search missed to join all the groups that those tie."""

    #: As `LINK` records, and as `CROSSING` records.
    links: Ranges
    crossings: Ranges

    @staticmethod
    def put(task: Task, crossings: Records) -> "Misses":
        """Store `CROSSING` records in both forms."""
        return Misses(task.put(crossings["link"]), task.put(crossings))

    @staticmethod
    def of(parts: Sequence["Misses"]) -> "Misses":
        """Combine the misses of several tasks."""
        return Misses(flatten(p.links for p in parts), flatten(p.crossings for p in parts))


@dataclass
class Groups:
    """The corpus's groups, as a loop has made them so far."""

    run: Loop
    sources: list[RowSource]
    grouping: Grouping
    undated_train: bool

    @property
    def members(self) -> list[MemberSource]:
        return with_groups(self.sources, self.grouping.urls)

    def regroup(self, more_links: Ranges) -> None:
        """Compute the groups again from the current sources, their forest and `more_links`."""
        links = self.grouping.forest + more_links
        self.grouping = self.run(group_rows(self.sources, links, self.undated_train))

    def close(self, seal: Callable[[], Misses], *, may_merge: bool = True) -> None:
        """Call `seal` until it misses nothing. Each other call joins groups, so this ends.

        `may_merge` is false if the crossings name other groups than these, such as pieces.
        """
        while (misses := seal()).links:
            if may_merge and merge.fits(self.run.budget, misses.crossings):
                self.grouping = self.run(merge.merge_groups(self.grouping, misses.crossings))
            else:
                self.regroup(misses.links)
