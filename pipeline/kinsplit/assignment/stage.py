"""The assign stage: decide which groups are held out, test first."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Ints, scramble
from kinsplit.assignment import census, fixed, folds, pool, rare, refusals, sizing
from kinsplit.assignment.census import Census, Shares
from kinsplit.assignment.picking import Picker
from kinsplit.assignment.pool import Scope
from kinsplit.assignment.rules import SPLITS, TRAIN, Assignment, Pick, Window, write_groups
from kinsplit.assignment.sizing import Need
from kinsplit.errors import SettingsError
from kinsplit.groups.members import NEVER, Grouped
from kinsplit.groups.stage import Grouping
from kinsplit.job import Job
from kinsplit.reading.times import EPOCH, MICROSECOND
from kinsplit.runtime.tasks import Stage
from kinsplit.tuning import Tuning

#: The largest group stays in train if it has this share of the rows, as it does among three.
_DOMINANT_SHARE = 0.25
_BISECTION_TOLERANCE = 0.03


class Continued(NamedTuple):
    """What an earlier split decides about the held-out sets, each by its name."""

    #: The windows' starts, which stay or, with `--roll-forward`, are the earliest allowed.
    cutoffs: dict[str, int]
    #: The rows that a given size stands for, since a share does not grow with the corpus, and the
    #: rows with which the set needs no top-up.
    rows: dict[str, tuple[int, int]]
    fold_cutoffs: Sequence[int] = ()


class Earlier(NamedTuple):
    """The picks of the seal's last round. The first `settled` stay as they are."""

    picks: tuple[Pick, ...] = ()
    settled: int = 0


class _Bounds(NamedTuple):
    """The cutoffs that are settled, the earliest that the others may be, and whole picks."""

    starts: dict[str, int]
    floors: dict[str, int]
    picks: dict[str, Pick]


def assign(
    stage: Stage,
    job: Job,
    tuning: Tuning,
    blocks: Sequence[Grouped],
    grouping: Grouping,
    earlier: Earlier,
    continued: Continued,
) -> Assignment:
    """Raises `UnsplittableError` if a set that was asked for would be empty."""
    rows = sum(size * count for size, count in grouping.sizes.items())
    is_dominant = not job.time and max(grouping.sizes) >= _DOMINANT_SHARE * rows
    kept = np.array([grouping.largest] * is_dominant, np.int64)
    rules = Assignment(
        seed=job.seed,
        timed=bool(job.time),
        gap=job.gap // MICROSECOND,
        undated_train=job.undated == "train",
        max_group_rows=sizing.group_limit(job, grouping.sizes),
        kept=write_groups(stage, kept),
        has_minimum=bool(job.min_per_class),
        keeps_sets=job.keeps_sets,
        fixed=tuple(map(SPLITS.index, job.fixed_sets)),
    )
    counts = stage.fold("census", census.count, [(b, rules) for b in blocks], census.combine)
    if not counts.counted_rows:
        raise refusals.nothing_counts(job, counts)
    needs = sizing.needs(job, counts.labelled_rows)
    for name, (asked, enough) in continued.rows.items():
        needs[name] = needs[name]._replace(rows=asked, enough_rows=enough)
    columns = len(job.balanced_columns)
    if job.label and not job.min_per_class and counts.are_groups(job.label_column):
        rules = replace(rules, holds_out_classes=True)
        columns -= job.balanced_columns[-1:] == (job.label,)
    else:
        kept = np.union1d(kept, _anchors(job, counts, len(needs)))
        rules = replace(rules, kept=write_groups(stage, kept))
    shares = counts.shares(columns)
    needs = _with_rare_rows(job, tuning, counts, shares, needs)
    given = {name: getattr(job, f"{name}_from") for name in needs}
    starts = {name: (time - EPOCH) // MICROSECOND for name, time in given.items() if time}
    bounds, standing = _Bounds(starts, dict(continued.cutoffs), {}), {}
    if job.keeps_sets:
        bounds = _Bounds(dict(continued.cutoffs), {}, {})
    scopes = _scopes(rules, job.held_out_sets, bounds.starts if job.keeps_sets else {})
    if job.keeps_sets and needs:
        jobs = [(block, [scopes[name] for name in needs], shares.columns) for block in blocks]
        found = stage.fold("standing", pool.standing, jobs, pool.combine_standing)
        standing = dict(zip(needs, found, strict=True))
    _fix(stage, job, blocks, scopes, bounds)
    bounds.picks.update({pick.name: pick for pick in earlier.picks[: earlier.settled]})
    for name, own in standing.items():
        kept_rows, squares = int(own["rows"].sum()), int(own["squares"].sum())
        needs[name] = needs[name]._replace(kept_rows=kept_rows, kept_squares=squares)
    picker = Picker(
        stage, job, tuning, blocks, counts.labelled_rows, shares, earlier.picks, standing
    )

    result = _pick_all(picker, rules, needs, bounds, None)
    if job.time and needs and result.picks[-1].name not in bounds.starts:
        result = _leave_enough_to_train(picker, result, needs, bounds)
    for pick in result.picks:
        if not pick.rows:
            raise refusals.empty(job, pick.name, grouping, rules.max_group_rows, counts)
    if job.folds:
        result = replace(result, folds=folds.plan(picker, result, continued.fold_cutoffs))
    return result


def _with_rare_rows(
    job: Job, tuning: Tuning, counts: Census, shares: Shares, needs: dict[str, Need]
) -> dict[str, Need]:
    if not (least := job.min_per_class):
        return needs
    own = shares.share[shares.column == job.label_column]
    if min(least * len(own), counts.labelled_rows) > tuning.pool_rows:
        raise SettingsError(
            f"--min-per-class {least:,} asks for {least * len(own):,} rows in each set, and the "
            f"limit is {tuning.pool_rows:,}. Lower it, or merge classes."
        )
    return {n: rare.enlarged(need, own, least, counts.labelled_rows) for n, need in needs.items()}


def _scopes(rules: Assignment, names: Sequence[str], cutoffs: dict[str, int]) -> dict[str, Scope]:
    """Each set with the window that the cutoffs give it, or else all time."""
    scopes, end = {}, NEVER
    for name in names:
        scopes[name] = Scope(rules, name, Window(cutoffs[name], end) if cutoffs else Window())
        end = scopes[name].window.start - rules.gap
    return scopes


def _fix(
    stage: Stage, job: Job, blocks: Sequence[Grouped], scopes: dict[str, Scope], bounds: _Bounds
) -> None:
    """Add the fixed sets to the bounds. With time, each begins with its first row."""
    sets = {
        name: stage.fold("fixed", fixed.survey, [(b, scopes[name]) for b in blocks], fixed.combine)
        for name in job.fixed_sets
    }
    refusals.check_fixed(job, sets)
    for name, own in sets.items():
        start = bounds.starts.setdefault(name, own.first_time) if job.time else Window().start
        need = Need(own.named_rows, None, job.group_correlation)
        bounds.picks[name] = Pick(name, Window(start), need, 0, [], own.rows, "fixed")
    if job.time and "validation" in sets and not job.keeps_sets:
        bounds.floors["test"] = sets["validation"].last_time + job.gap // MICROSECOND + 1


def _anchors(job: Job, counts: Census, sets: int) -> Ints:
    """The groups that keep every class in train, less any that would leave a set empty."""
    # With time, a group that is not drawn does not train either.
    if job.time or job.no_stratify or not job.label:
        return np.empty(0, np.int64)
    anchors = counts.anchors(job.label_column)
    return anchors[np.argsort(scramble(anchors, job.seed))][: max(0, counts.eligible_groups - sets)]


def _pick_all(
    picker: Picker,
    rules: Assignment,
    needs: dict[str, Need],
    bounds: _Bounds,
    most_rows: int | None,
) -> Assignment:
    job, (starts, floors, settled) = picker.job, bounds
    own = {name: need.at_most(most_rows or need.rows) for name, need in needs.items()}
    for name in job.held_out_sets:
        if pick := settled.get(name):
            pick = pick._replace(window=pick.window._replace(end=rules.next_end))
            rules = replace(rules, picks=(*rules.picks, pick))
            continue
        need, later = own[name], own.get("validation") if name == "test" else None
        scope = Scope(rules, name, Window(end=rules.next_end))
        if job.time:
            start = starts.get(name, scope.window.start)
            if later and name not in starts and "validation" in starts:
                start = starts["validation"] + rules.gap + 1
            if name in floors and floors[name] >= start:
                # The next set has the time before that to itself.
                start, later = floors[name], None
            scope = scope._replace(window=scope.window._replace(start=start))
            scope = scope._replace(window=picker.window(scope, name in starts, need, later))
            later = None
        pick = picker.pick(scope, need, later, is_shrunk=need != needs[name])
        rules = replace(rules, picks=(*rules.picks, pick._replace(need=needs[name])))
    return rules


def _leave_enough_to_train(
    picker: Picker, result: Assignment, needs: dict[str, Need], bounds: _Bounds
) -> Assignment:
    """Bisect to the largest held-out sets, and so the cutoffs, that leave train no smaller."""

    def fits(rules: Assignment) -> bool:
        jobs = [(block, rules) for block in picker.blocks]
        held = [pick.rows for pick in rules.picks if pick.name not in bounds.picks]
        train = picker.stage.fold("train", _train_rows, jobs, lambda parts: sum(parts))
        return min(held) > 0 and train >= max(held)

    if fits(result):
        return result
    rules, fitting = replace(result, picks=()), None
    low, high = 0, max(pick.rows for pick in result.picks)
    while high - low > max(1, _BISECTION_TOLERANCE * high):
        middle = (low + high) // 2
        result = _pick_all(picker, rules, needs, bounds, middle)
        if fits(result):
            low, fitting = middle, result
        else:
            high = middle
    return fitting or result


def _train_rows(block: Grouped, rules: Assignment) -> int:
    """Undated rows are left out, or they would let the held-out sets take all the dated ones."""
    rows = block.load()
    return int(np.sum((rules.judge(rows).split == TRAIN) & rows.counted))
