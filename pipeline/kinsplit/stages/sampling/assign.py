"""The assign stage: decide which groups are held out, test first."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kinsplit.config.job import Job
from kinsplit.config.tuning import Tuning
from kinsplit.core.arrays import Ints, hash64
from kinsplit.core.schema import SPLITS, TRAIN
from kinsplit.engine import Executor, stage
from kinsplit.stages.components.grouping import Grouping
from kinsplit.stages.members import NEVER, MemberSource
from kinsplit.stages.sampling import class_counts, fixed_sets, folds, pool, refusals, sizing
from kinsplit.stages.sampling.assignment import Assignment, Selection, Window, write_groups
from kinsplit.stages.sampling.class_counts import ClassCounts
from kinsplit.stages.sampling.placement import place
from kinsplit.stages.sampling.pool import Candidates
from kinsplit.stages.sampling.rare_classes import with_rare_rows
from kinsplit.stages.sampling.selecting import Selector
from kinsplit.stages.sampling.sizing import SizeTarget
from kinsplit.tables.columns.times import EPOCH, MICROSECOND

#: The largest group stays in train if it has this share of the rows, as it does among three.
_DOMINANT_SHARE = 0.25
_BISECTION_TOLERANCE = 0.03


class StandingSets(NamedTuple):
    """What an earlier split decides about the held-out sets, each by its name."""

    #: The windows' starts, which stay or, with `--roll-forward`, are the earliest allowed.
    cutoffs: dict[str, int]
    #: The rows that a given size stands for, since a share does not grow with the corpus, and the
    #: rows with which the set needs no top-up.
    rows: dict[str, tuple[int, int]]
    fold_cutoffs: Sequence[int] = ()


class LastRound(NamedTuple):
    """The selections of the seal's last round. The first `settled` stay as they are."""

    selections: tuple[Selection, ...] = ()
    settled: int = 0


class _Presets(NamedTuple):
    """What is decided before any set is drawn, by the set's name."""

    #: The cutoffs that are decided, and the earliest that the others may be.
    starts: dict[str, int]
    floors: dict[str, int]
    #: The sets that are not drawn: fixed ones, and those that the seal has settled.
    selections: dict[str, Selection]


@stage("assign")
def assign_groups(
    executor: Executor,
    job: Job,
    tuning: Tuning,
    sources: Sequence[MemberSource],
    grouping: Grouping,
    earlier: LastRound,
    continued: StandingSets,
) -> Assignment:
    """Draw the held-out sets and the folds, and return them as rules for `placement.place`.

    It counts the classes, chooses the anchors, sizes each set, and selects test and then validation
    from the groups that are left. `earlier` is the result before the seal merged groups, which the
    new draw changes little. `continued` comes from `--previous`.

    Raises `UnsplittableError` if a set that was asked for would be empty, or the sizes leave no row
    to train.
    """
    rows = sum(size * count for size, count in grouping.sizes.items())
    is_dominant = not job.time and max(grouping.sizes) >= _DOMINANT_SHARE * rows
    anchors = np.array([grouping.largest] if is_dominant else [], np.int64)
    rules = Assignment(
        seed=job.seed,
        is_timed=bool(job.time),
        gap=job.gap // MICROSECOND,
        undated_train=job.undated == "train",
        max_group_rows=sizing.group_limit(job, grouping.sizes),
        anchors=write_groups(executor, anchors),
        has_minimum=bool(job.min_per_class),
        keeps_sets=job.keeps_sets,
        fixed=tuple(map(SPLITS.index, job.fixed_sets)),
    )
    jobs = [(source, rules) for source in sources]
    counts = executor.tree_reduce("census", class_counts.count, jobs, class_counts.combine)
    if not counts.counted_rows:
        raise refusals.nothing_counts(job, counts)
    needs = sizing.size_targets(job, counts.labelled_rows)
    for name, (asked, enough) in continued.rows.items():
        needs[name] = needs[name]._replace(rows=asked, enough_rows=enough)
    columns = len(job.balanced_columns)
    if job.label and not job.min_per_class and counts.are_groups(job.label_column):
        rules = replace(rules, holds_out_classes=True)
        if job.balanced_columns[-1:] == (job.label,):
            columns -= 1
    else:
        anchors = np.union1d(anchors, _anchors(job, counts, len(needs)))
        rules = replace(rules, anchors=write_groups(executor, anchors))
    shares = counts.shares(columns)
    needs = with_rare_rows(job, needs, shares, counts.labelled_rows, tuning.pool_rows)

    given = {name: getattr(job, f"{name}_from") for name in needs}
    starts = {name: (time - EPOCH) // MICROSECOND for name, time in given.items() if time}
    presets, standing = _Presets(starts, dict(continued.cutoffs), {}), {}
    if job.keeps_sets:
        presets = _Presets(dict(continued.cutoffs), {}, {})
    scopes = _scopes(rules, job.held_out_sets, presets.starts if job.keeps_sets else {})
    if job.keeps_sets and needs:
        requests = [(s, [scopes[name] for name in needs], shares.columns) for s in sources]
        found = executor.tree_reduce("standing", pool.standing, requests, pool.combine_standing)
        standing = dict(zip(needs, found, strict=True))
    for name, entries in standing.items():
        rows, squares = int(entries["rows"].sum()), int(entries["squares"].sum())
        needs[name] = needs[name]._replace(standing_rows=rows, standing_squares=squares)
    _add_fixed_sets(executor, job, sources, scopes, presets)
    presets.selections.update({s.name: s for s in earlier.selections[: earlier.settled]})

    selector = Selector(
        executor, job, tuning, sources, counts.labelled_rows, shares, earlier.selections, standing
    )
    result = _select_all(selector, rules, needs, presets, None)
    if job.time and needs and result.selections[-1].name not in presets.starts:
        result = _leave_enough_to_train(selector, result, needs, presets)
    for selection in result.selections:
        if not selection.rows:
            raise refusals.empty(job, selection.name, grouping, rules.max_group_rows, counts)
    if job.folds:
        result = replace(result, folds=folds.plan(selector, result, continued.fold_cutoffs))
    return result


def _scopes(
    rules: Assignment, names: Sequence[str], cutoffs: dict[str, int]
) -> dict[str, Candidates]:
    """Return each set's candidates, in the window that the cutoffs give it or else in all time."""
    scopes, end = {}, NEVER
    for name in names:
        scopes[name] = Candidates(rules, name, Window(cutoffs[name], end) if cutoffs else Window())
        end = scopes[name].window.start - rules.gap
    return scopes


def _add_fixed_sets(
    executor: Executor,
    job: Job,
    sources: Sequence[MemberSource],
    scopes: dict[str, Candidates],
    presets: _Presets,
) -> None:
    """Add the fixed sets to the presets. With time, each begins with its first row by default."""
    sets = {}
    for name in job.fixed_sets:
        jobs = [(source, scopes[name]) for source in sources]
        sets[name] = executor.tree_reduce("fixed", fixed_sets.survey, jobs, fixed_sets.combine)
    refusals.check_fixed(job, sets)
    for name, fixed in sets.items():
        start = presets.starts.setdefault(name, fixed.first_time) if job.time else Window().start
        need = SizeTarget(fixed.named_rows, None, job.group_correlation)
        presets.selections[name] = Selection(name, Window(start), need, 0, [], fixed.rows, "fixed")
    if job.time and "validation" in sets and not job.keeps_sets:
        presets.floors["test"] = sets["validation"].last_time + job.gap // MICROSECOND + 1


def _anchors(job: Job, counts: ClassCounts, sets: int) -> Ints:
    """Return groups that keep every class in train, but not so many that a set is left empty."""
    # With time, a group that is not drawn does not train either.
    if job.time or job.no_stratify or not job.label:
        return np.empty(0, np.int64)
    anchors = counts.anchors(job.label_column)
    return anchors[np.argsort(hash64(anchors, job.seed))][: max(0, counts.eligible_groups - sets)]


def _select_all(
    selector: Selector,
    rules: Assignment,
    needs: dict[str, SizeTarget],
    presets: _Presets,
    max_rows: int | None,
) -> Assignment:
    """Return `rules` with a selection for each set, with every need capped at `max_rows`."""
    job, (starts, floors, settled) = selector.job, presets
    capped = {name: need.at_most(max_rows or need.rows) for name, need in needs.items()}
    for name in job.held_out_sets:
        if selection := settled.get(name):
            selection = selection._replace(window=selection.window._replace(end=rules.next_end))
            rules = replace(rules, selections=(*rules.selections, selection))
            continue
        need, later = capped[name], capped.get("validation") if name == "test" else None
        scope = Candidates(rules, name, Window(end=rules.next_end))
        if job.time:
            start = starts.get(name, scope.window.start)
            if later and name not in starts and "validation" in starts:
                start = starts["validation"] + rules.gap + 1
            if name in floors and floors[name] >= start:
                # The next set has the time before that to itself, so nothing is shared.
                start, later = floors[name], None
            scope = scope._replace(window=scope.window._replace(start=start))
            scope = scope._replace(window=selector.window(scope, name in starts, need, later))
            later = None
        selection = selector.select(scope, need, later, is_shrunk=need != needs[name])
        rules = replace(
            rules, selections=(*rules.selections, selection._replace(size_target=needs[name]))
        )
    return rules


def _leave_enough_to_train(
    selector: Selector, result: Assignment, needs: dict[str, SizeTarget], presets: _Presets
) -> Assignment:
    """Bisect to the largest held-out sets, and so the cutoffs, that leave train no smaller."""

    def fits(rules: Assignment) -> bool:
        jobs = [(source, rules) for source in selector.sources]
        held = [s.rows for s in rules.selections if s.name not in presets.selections]
        train = selector.executor.tree_reduce("train", _train_rows, jobs, lambda parts: sum(parts))
        return min(held) > 0 and train >= max(held)

    if fits(result):
        return result
    rules, fitting = replace(result, selections=()), None
    low, high = 0, max(selection.rows for selection in result.selections)
    while high - low > max(1, _BISECTION_TOLERANCE * high):
        middle = (low + high) // 2
        result = _select_all(selector, rules, needs, presets, middle)
        if fits(result):
            low, fitting = middle, result
        else:
            high = middle
    return fitting or result


def _train_rows(source: MemberSource, rules: Assignment) -> int:
    """Count train's counted rows.

    Undated rows are left out, or they would let the held-out sets take all the dated ones.
    """
    rows = source.load()
    return int(np.sum((place(rules, rows).split == TRAIN) & rows.counted))
