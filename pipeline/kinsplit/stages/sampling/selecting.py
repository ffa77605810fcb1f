"""Selecting one held-out set: its window, then its groups, from bounded views of the corpus."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

import numpy as np

from kinsplit.config.job import Job
from kinsplit.config.tuning import Tuning
from kinsplit.core.arrays import Ints, Records, flatten, hash64
from kinsplit.core.schema import SPLITS
from kinsplit.engine import Executor
from kinsplit.stages.members import MemberSource
from kinsplit.stages.sampling import cutoffs, draw, pool, rare_classes
from kinsplit.stages.sampling.assignment import Salt, Selection, Window, read_groups, write_groups
from kinsplit.stages.sampling.class_counts import Shares
from kinsplit.stages.sampling.pool import Candidates, Request, Survey
from kinsplit.stages.sampling.sizing import SizeTarget

#: The pool holds this many times the set, so that rare classes have groups to choose from.
_POOL_FACTOR = 8
#: For the sake of large groups, it may have this many times as many groups as it usually has rows.
_MAX_POOL_GROWTH = 2
#: A window that was measured on a sample is made this much larger.
_SAMPLING_MARGIN = 1.02
#: The share of the corpus that a window may leave unused for its class shares. Two windows then
#: stay within the default of --max-excluded-share.
_MAX_SURPLUS = 0.1
#: Few old groups vary in size, so a given size gets this much more of them, and of the time.
_OLD_MARGIN = 1.1


@dataclass(frozen=True)
class Selector:
    """Selects sets on the driver, from the surveys and pools that tasks send it.

    In its methods, `later` is the need of a set that will draw from the same candidates.
    """

    executor: Executor
    job: Job
    tuning: Tuning
    sources: Sequence[MemberSource]
    labelled_rows: int
    shares: Shares
    #: The selections from before the seal's latest merges.
    earlier: tuple[Selection, ...]
    #: For each set that is continued, the rows that stay in it, as entries of its bulk.
    standing: dict[str, Records]

    def window(
        self, scope: Candidates, is_given: bool, need: SizeTarget, later: SizeTarget | None
    ) -> Window:
        """Return the set's window of time, which is as late as its size and class shares allow.

        The window of `scope` is the widest allowed. If `is_given`, its start stays, and only the
        share of old groups is decided.
        """
        with_old = self.job.hold_out_old_groups
        if is_given and not with_old:
            return scope.window
        scope = scope._replace(window=scope.window._replace(old_share=float(with_old)))
        survey = self._survey(scope)
        if not survey.rows:
            return scope.window if is_given else Window(scope.window.end, scope.window.end)
        timeline, widest = survey.timeline, scope.window
        share = self.job.max_held_out_share
        if self.job.roll_forward:
            # Most old groups have trained, and the sets need all the others.
            share = 1
        elif need.effective is None:
            # Old groups give a set this share of the groups over this share of the time.
            share = max(share, min(1 / 3, _OLD_MARGIN * math.sqrt(need.rows / survey.rows)))
        if is_given:
            last = len(timeline.times) - 1
        elif with_old:
            last = timeline.reaching(share * survey.rows)
        else:
            max_rows = need.target(survey.largest, survey.largest**2)
            last = timeline.reaching(cutoffs.WINDOW_FACTOR * max_rows)
            need = need.at_most(math.ceil(survey.rows * _part(need, later, survey)))
        floor = widest.start if is_given else int(timeline.times[last])
        below = min(1, self._pool_rows(survey) / timeline.rows[last])
        grid = timeline.times[last::-1] if with_old else None
        scope = scope._replace(window=widest._replace(start=floor))
        entries = self._gather(scope, Request(self.shares.columns, 0, below, grid))

        times, old_share = entries["start"], 0.0
        if with_old:
            random_keys = scope.rules.random_keys(entries["group"], Salt.OLD, scope.name)
            old_share = cutoffs.admitted_share(random_keys[times < floor], share)
            times = np.where(random_keys < old_share, entries["time"], times)
            entries, times = entries[times >= floor], times[times >= floor]
        if is_given or not len(entries):
            return Window(floor, widest.end, old_share)
        scale = 1 if below == 1 else 1 / (below * _SAMPLING_MARGIN)
        room = cutoffs.Room(_room(need, later, survey), _MAX_SURPLUS * self.labelled_rows)
        start = cutoffs.latest_cutoff(entries, times, need, self.shares, scale, room)
        return Window(start, widest.end, old_share)

    def select(
        self, scope: Candidates, need: SizeTarget, later: SizeTarget | None, *, is_shrunk: bool
    ) -> Selection:
        """Draw the set from the candidates in the window of `scope`, and store its groups.

        `is_shrunk` says that `need` was lowered to leave enough rows to train.
        """
        standing = self.standing.get(scope.name, np.empty(0, pool.ENTRY))
        taken, spared = self._for_rare_classes(scope, standing, is_shared=later is not None)
        if not (need.max_new_rows or len(taken)):
            return Selection(scope.name, scope.window, need, 0, [], need.standing_rows, "cap")
        survey = self._survey(scope)
        target = need.target(survey.rows, survey.squares)
        span = max(_POOL_FACTOR * target, self.tuning.pool_groups * survey.largest)
        span = min(span, self._pool_rows(survey))
        # The pool is the `span` rows around the set's end, in the order of the random keys.
        part, bulk, below = _part(need, later, survey), 0.0, 1.0
        if survey.rows > span:
            bulk = max(0, min(target, part * survey.rows) - span / 2) / survey.rows
            below = bulk + span / survey.rows
        named = (write_groups(self.executor, groups) for groups in (taken, spared))
        entries = self._gather(scope, Request(self.shares.columns, bulk, below, None, *named))
        candidates = draw.as_pool(np.concatenate([standing, entries]), self.shares)
        if not (bulk or len(taken)) and below >= 1:
            target = need.target(survey.rows, int(np.sum(candidates.rows**2)))

        room = _room(need, later, survey)
        # A given size is a target to come near. The formula's cap is a limit.
        is_capped = need.effective is not None or is_shrunk
        goal = draw.Goal(
            need=need,
            target=need.standing_rows + min(target, room),
            ceiling=need.standing_rows + (min(need.max_new_rows, room) if is_capped else room),
            # The next set has the groups outside the pool too.
            part=min(1, part / (min(1, below) - bulk)),
            seed=int(hash64(np.array([self.job.seed]), Salt.DRAW, SPLITS.index(scope.name))[0]),
        )
        before = flatten(earlier.groups for earlier in self.earlier if earlier.name == scope.name)
        drawn = draw.draw(candidates, goal, self.shares, read_groups(before))
        rows = candidates.bulk_rows + int(candidates.rows[np.isin(candidates.group, drawn)].sum())
        groups = write_groups(self.executor, np.union1d(drawn, taken))
        limit: Final = "train" if is_shrunk else "cap" if need.max_new_rows <= room else "scarce"
        return Selection(scope.name, scope.window, need, bulk, groups, rows, limit)

    def _for_rare_classes(
        self, scope: Candidates, standing: Records, *, is_shared: bool
    ) -> tuple[Ints, Ints]:
        if not (minimum := self.job.min_per_class):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        jobs = [(source, scope, self.job.label_column, 2 * minimum) for source in self.sources]
        combine = partial(rare_classes.combine, 2 * minimum)
        entries = self.executor.tree_reduce("rare", rare_classes.sample, jobs, combine)
        return rare_classes.choose(entries, standing, minimum, is_shared=is_shared)

    def _pool_rows(self, survey: Survey) -> int:
        """The pool's limit. It grows with the largest group, while the number of groups allows."""
        usual, largest = self.shares.rows_in(self.tuning.pool_rows), survey.largest
        affordable = max(round(_MAX_POOL_GROWTH * usual * survey.mean_rows), _POOL_FACTOR * largest)
        return max(usual, min(self.tuning.pool_groups * largest, affordable))

    def _survey(self, scope: Candidates) -> Survey:
        jobs = [(source, scope) for source in self.sources]
        return self.executor.tree_reduce("survey", pool.survey, jobs, pool.combine_surveys)

    def _gather(self, scope: Candidates, request: Request) -> Records:
        jobs = [(source, scope, request) for source in self.sources]
        return self.executor.tree_reduce("pool", pool.gather, jobs, pool.combine_entries)


def _room(need: SizeTarget, later: SizeTarget | None, survey: Survey) -> int:
    """Return the rows that a set may use of those that it shares with the next."""
    left = survey.rows - (later.target(survey.rows, survey.squares) if later else 0)
    return max(left, math.floor(_part(need, later, survey) * survey.rows))


def _part(need: SizeTarget, later: SizeTarget | None, survey: Survey) -> float:
    """Return a set's fair part, up to 1, of the groups that it shares with the next."""
    rows = max(1, need.target(survey.rows, survey.squares))
    return rows / (rows + later.target(survey.rows, survey.squares)) if later else 1.0
