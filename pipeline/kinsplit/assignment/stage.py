"""The assign stage: decide which groups are held out, test first."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from kinsplit.arrays import Ints
from kinsplit.assignment import census, sizing
from kinsplit.assignment.census import Census
from kinsplit.assignment.picking import Picker
from kinsplit.assignment.pool import Scope
from kinsplit.assignment.rules import TRAIN, Assignment, Pick, Window, write_groups
from kinsplit.assignment.sizing import Need
from kinsplit.errors import UnsplittableError
from kinsplit.groups.members import Grouped
from kinsplit.groups.stage import Grouping
from kinsplit.job import Job
from kinsplit.runtime.tasks import Stage
from kinsplit.tuning import Tuning

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
MICROSECOND = timedelta(microseconds=1)
#: The largest group stays in train if it has this share of the rows, as it does among three.
_DOMINANT_SHARE = 0.25


def assign(
    stage: Stage,
    job: Job,
    tuning: Tuning,
    blocks: Sequence[Grouped],
    grouping: Grouping,
    earlier: tuple[Pick, ...],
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
        kept=write_groups(stage.folder, kept),
    )
    counts = stage.fold("census", census.count, [(b, rules) for b in blocks], census.combine)
    if not counts.counted_rows:
        raise _nothing_counts(job, counts)
    needs = sizing.needs(job, counts.labelled_rows)
    kept = np.union1d(kept, _anchors(job, counts, len(needs)))
    rules = replace(rules, kept=write_groups(stage.folder, kept))
    picker = Picker(stage, job, tuning, blocks, counts.shares(len(job.balanced_columns)), earlier)

    result = _pick_all(picker, rules, needs, None)
    if job.time and any(getattr(job, f"{name}_from") is None for name in needs):
        result = _leave_enough_to_train(picker, result, needs)
    for pick in result.picks:
        if not pick.rows:
            raise _empty(job, pick.name, grouping, rules.max_group_rows, counts)
    return result


def _anchors(job: Job, counts: Census, sets: int) -> Ints:
    """The groups that keep every class in train, unless that would leave a set without any."""
    none = np.empty(0, np.int64)
    # With time, a group that is not drawn does not train either.
    if job.time or job.no_stratify or not job.label:
        return none
    anchors = counts.anchors(job.class_columns.index(job.label))
    return anchors if counts.eligible_groups - len(anchors) >= sets else none


def _pick_all(
    picker: Picker, rules: Assignment, needs: dict[str, Need], most_rows: int | None
) -> Assignment:
    job = picker.job
    given = {name: getattr(job, f"{name}_from") for name in needs}
    starts = {name: (time - EPOCH) // MICROSECOND for name, time in given.items() if time}
    own = {name: need.at_most(most_rows or need.rows) for name, need in needs.items()}
    for name, need in own.items():
        later = own.get("validation") if name == "test" else None
        scope = Scope(rules, name, Window(end=rules.next_end))
        if job.time:
            start = starts.get(name, scope.window.start)
            if later and name not in starts and "validation" in starts:
                start = starts["validation"] + rules.gap + 1
            scope = scope._replace(window=scope.window._replace(start=start))
            scope = scope._replace(window=picker.window(scope, name in starts, need, later))
            later = None
        pick = picker.pick(scope, need, later, is_shrunk=need != needs[name])
        rules = replace(rules, picks=(*rules.picks, pick._replace(need=needs[name])))
    return rules


def _leave_enough_to_train(
    picker: Picker, result: Assignment, needs: dict[str, Need]
) -> Assignment:
    """Shrink the held-out sets, and so move automatic cutoffs later, until train is the largest."""
    most_rows = max(need.rows for need in needs.values())
    while most_rows > 1:
        jobs = [(block, result) for block in picker.blocks]
        train = picker.stage.fold("train", _train_rows, jobs, lambda parts: sum(parts))
        held = [pick.rows for pick in result.picks]
        if not max(held) or (min(held) and train >= max(held)):
            break
        largest = min(most_rows, max(held))
        is_starved = not (train and min(held))
        most_rows = largest // 4 if is_starved else min(largest - 1, max(train, 3 * largest // 4))
        most_rows = max(1, most_rows)
        result = _pick_all(picker, replace(result, picks=()), needs, most_rows)
    return result


def _train_rows(block: Grouped, rules: Assignment) -> int:
    rows = block.load()
    return int(np.sum((rules.judge(rows).split == TRAIN) & rows.labelled))


def _nothing_counts(job: Job, counts: Census) -> UnsplittableError:
    if not counts.labelled_rows:
        return UnsplittableError(f"Column {job.label!r} (--label) is empty in every row.")
    lacking = [f"a time in {job.time!r} (--time)"] * bool(job.time)
    lacking += ["a finite, non-zero vector"] * job.has_vectors
    return UnsplittableError(f"No row can be held out: each lacks {' or '.join(lacking)}.")


def _empty(
    job: Job, name: str, grouping: Grouping, limit: int, counts: Census
) -> UnsplittableError:
    groups, largest = sum(grouping.sizes.values()), max(grouping.sizes)
    remedies = []
    if job.time:
        cause = "no group that may be held out begins in its time window"
        remedies += ["pass --hold-out-old-groups"] * (not job.hold_out_old_groups)
        remedies += ["move --validation-from or --test-from"] * bool(
            job.validation_from or job.test_from
        )
        remedies += ["shorten --gap"] * bool(job.gap) + ["leave out --time"]
    else:
        cause = f"{counts.eligible_groups:,} of them may be held out"
        remedies += ["raise --threshold"] * job.has_vectors
        remedies += ["use a finer --group-by"] * bool(job.group_by)
        remedies += [f"raise --max-group-rows from {limit:,}"] * (groups > 2 and largest > limit)
        remedies += ["pass --validation-size 0"] * (name == "validation") or ["add rows"]
    advice = ", or ".join(remedies)
    return UnsplittableError(
        f"The {name} set would be empty. The rows form {groups:,} group{'s' * (groups != 1)}, the "
        f"largest of {largest:,} rows, and {cause}. {advice[0].upper()}{advice[1:]}."
    )
