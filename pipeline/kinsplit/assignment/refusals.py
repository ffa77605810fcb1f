"""Why a set would be empty, and what would fill it."""

from kinsplit.assignment.census import Census
from kinsplit.assignment.fixed import Fixed
from kinsplit.errors import UnsplittableError
from kinsplit.groups.stage import Grouping
from kinsplit.job import Job
from kinsplit.reading.times import EPOCH, MICROSECOND


def _day(time: int) -> str:
    return f"{EPOCH + time * MICROSECOND:%Y-%m-%d %H:%M}"


def old_groups_remedy(excluded_share: float = 0) -> str:
    """The flags for groups that last the whole period. They seldom exclude over 90%."""
    return f"--hold-out-old-groups --max-excluded-share {max(excluded_share, 0.9):g}"


def nothing_counts(job: Job, counts: Census) -> UnsplittableError:
    if not counts.labelled_rows and job.train_only:
        unlabelled = " or lacks a label" * bool(job.label)
        return UnsplittableError(f"No row can be held out: each passes --train-only{unlabelled}.")
    if not counts.labelled_rows:
        return UnsplittableError(
            f"Column {job.label!r} (--label) is empty in every row that counts."
        )
    causes = [f"lacks a time in {job.time!r} (--time)"] * bool(job.time)
    causes += ["lacks a finite, non-zero vector"] * job.has_vectors
    causes += ["matches a reference"] * job.has_references
    return UnsplittableError(f"No row can be held out: each {' or '.join(causes)}.")


def empty(job: Job, name: str, grouping: Grouping, limit: int, counts: Census) -> UnsplittableError:
    groups, largest = sum(grouping.sizes.values()), max(grouping.sizes)
    if job.keeps_sets:
        causes = ["a changed key or threshold", *["--where"] * bool(job.where)]
        causes += ["a reference"] * job.has_references + ["--gap"] * bool(job.gap)
        causes += ["copies of deleted training rows"] * job.has_vectors
        if job.also_previous:
            causes = [f"training in {len(job.also_previous):,} other splits", *causes]
        return UnsplittableError(
            f"The {name} set would be empty: it keeps no row from {job.previous}, and no wholly "
            f"new group can top it up. If it had rows, check whether {' or '.join(causes)} took "
            f"them. Else add rows{', or pass --roll-forward' * bool(job.time)}."
        )
    remedies = []
    if job.roll_forward:
        cause = "none that is new enough for it begins after the old cutoff"
        remedies += ["wait for later rows", "leave out --roll-forward"]
    elif job.time and name == "test" and job.validation_where:
        cause = "none begins after the last row that passes --validation-where"
        remedies += ["name earlier rows", "pass --test-size 0", "leave out --time"]
    elif job.time:
        first, last = map(_day, counts.times)
        cause = f"none that may be held out begins in its window (times run from {first} to {last})"
        is_tied = largest > 1 and not job.hold_out_old_groups
        remedies += [f"pass {old_groups_remedy()}"] * is_tied
        remedies += ["move --validation-from or --test-from"] * bool(
            job.validation_from or job.test_from
        )
        remedies += ["shorten --gap"] * bool(job.gap) + ["leave out --time"]
    else:
        cause = f"{counts.eligible_groups:,} of them may be held out"
        remedies += ["raise --threshold"] * (job.has_vectors and largest > 1)
        remedies += ["use a finer --group-by, where a list ties by each of its values"] * bool(
            job.group_by and largest > 1
        )
        remedies += [f"raise --max-group-rows from {limit:,}"] * (groups > 2 and largest > limit)
        remedies += ["pass --validation-size 0"] * (name == "validation") or ["add rows"]
    advice = ", or ".join(remedies)
    return UnsplittableError(
        f"The {name} set would be empty. The rows form {groups:,} group{'s' * (groups != 1)}, the "
        f"largest of {largest:,} row{'s' * (largest != 1)}, and {cause}. "
        f"{advice[0].upper()}{advice[1:]}."
    )


def check_fixed(job: Job, sets: dict[str, Fixed]) -> None:
    for name, own in sets.items():
        if not own.named_rows:
            condition = job.conditions[f"{name}_where"]
            raise UnsplittableError(
                f"No row that may be held out passes --{name}-where {condition!r}."
            )
        if not own.rows:
            causes = ["lacks a label"] * bool(job.label) + ["lacks a time"] * bool(job.time)
            causes += ["has a bad vector"] * job.has_vectors
            causes += ["matches a reference"] * job.has_references
            causes += ["is tied to the test set"] * (name == "validation")
            causes += ["is tied to what has trained"] * bool(job.previous)
            raise UnsplittableError(
                f"The {name} set would be empty: each of the {own.named_rows:,} rows that pass "
                f"--{name}-where {' or '.join(causes)}."
            )
    if job.time and len(sets) == 2:
        last, first = sets["validation"].last_time, sets["test"].first_time
        if last + job.gap // MICROSECOND >= first:
            raise UnsplittableError(
                f"--validation-where has rows until {_day(last)}, and --test-where from "
                f"{_day(first)}, so time would not run forward{' by --gap' * bool(job.gap)}. Add "
                "the time to the conditions, or leave out --time."
            )
