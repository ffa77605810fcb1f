"""What a user must hear about a split, each with its remedy."""

import math
import re
from collections.abc import Iterator, Sequence

from kinsplit.assignment.rules import Pick
from kinsplit.assignment.sizing import MOST_SIZE_ERROR
from kinsplit.job import Job
from kinsplit.output import coverage, input_notices, set_notices
from kinsplit.report import Balance, Notice, Report

_MOST_CLASS_DISTANCE = 0.02
_MOST_NEVER_HELD_OUT = 0.05
_MOST_UNCHECKED = 0.05
_LEAST_EXPECTED_ERRORS = 10
_LEAST_RECALL = 0.99
#: The share of train that may go in one run without a doubt about the ids.
_MOST_GONE = 0.05
_HELD_OUT = ("validation", "test")


def _smaller_sets(job: Job) -> str:
    is_given = job.test_size or job.validation_size
    return "lower --test-size and --validation-size" if is_given else "raise --half-width"


def fewer_excluded(job: Job, reason: str) -> str:
    """What would exclude fewer rows for this reason."""
    if reason in ("surplus", "outside_window") and job.keeps_sets:
        return "pass --roll-forward" if job.time else "start a new split"
    if reason == "surplus" and (job.validation_from or job.test_from):
        return "move the cutoffs later or raise --test-size and --validation-size"
    if reason == "surplus" and job.balanced_columns:
        return "pass --no-stratify or give cutoffs with --validation-from and --test-from"
    return {
        "bad_embedding": "embed the rows whose vectors are missing, zero or not finite again",
        "reference": "check that the references are not the corpus itself",
        "bridge": "check the rows that the bridges run through, and any changed key or threshold",
        "near_held_out": "leave out --giant-groups cut"
        if job.giant_groups == "cut"
        else "check what ties other rows to the fixed sets",
        "undated": "pass --undated train",
        "gap": "shorten --gap",
        "outside_window": "leave out --time",
        "unlabelled": f"label those rows or {_smaller_sets(job)}",
        "surplus": "give cutoffs with --validation-from and --test-from",
    }[reason]


def notices(
    job: Job, report: Report, picks: Sequence[Pick], bad_rows: Sequence[str]
) -> list[Notice]:
    found = [*about_sizes(job, report, picks[::-1]), *_groups(job, report), *_search(job, report)]
    found += _unchecked(job, report)
    found += [*_references(job, report), *_history(job, report)]
    found += set_notices.about_sets(job, report, picks)
    for column, balance in report.balance.items():
        found += _classes(job, column, balance, is_multi_hot=column in report.inputs.multi_hot)
    if count := report.excluded.get("bad_embedding"):
        found.append(
            Notice(
                code="bad_embedding",
                message=f"{count:,} rows are excluded, as their vectors are missing, zero or not "
                f"finite: {'; '.join(bad_rows)}{' and more' * (count > len(bad_rows))}.",
                remedy="Embed them again. The excluded manifest lists them all.",
            )
        )
    return found


def about_sizes(job: Job, report: Report, picks: Sequence[Pick]) -> Iterator[Notice]:
    causes = {
        "cap": (
            f"The cap of {100 * job.max_held_out_share:g}% of the rows binds",
            "Accept it with a larger --half-width, raise --max-held-out-share or add data."
            + " To validate on all rows outside the test set, pass --folds 5." * (not job.folds),
        ),
        "rest": (
            "The formula takes at most half of the rows that the given size leaves",
            "Accept it, or lower the given size.",
        ),
        "scarce": (
            "Too few groups can be held out" + " in the time window" * bool(job.time),
            _more_groups(job, report),
        ),
        "old": (
            "Too few wholly new groups can top up the held-out sets",
            "Accept it: later runs top up from the groups that are new by then.",
        ),
        "rare": ("The rare classes need more rows", "Accept it, or lower --min-per-class."),
        "coarse": ("The groups are too large to fit", "Accept it, or use a finer --group-by."),
        "train": (
            "The held-out sets shrank so that train is not smaller than they are",
            f"Accept it, {_smaller_sets(job)}, or give --validation-from and --test-from.",
        ),
    }
    short: dict[str, list[str]] = {}
    rough = []
    for pick in picks:
        size, need = report.sizes[pick.name], pick.need
        effective = size.effective_rows or 0
        limit: str = "old" if job.keeps_sets and pick.limit == "scarce" else pick.limit
        # A set that is continued never gives up rows.
        off = need.rows - size.rows if job.keeps_sets else abs(size.rows - need.rows)
        if need.effective and effective < need.effective * (1 - 1e-9):
            short.setdefault("rest" if limit == "cap" and need.is_rest else limit, []).append(
                f"{pick.name} reaches a half-width of {size.half_width:.3g}, not "
                f"{job.half_width:g} ({math.floor(effective):,} of {need.effective:,} effective)"
            )
        elif not need.effective and off > MOST_SIZE_ERROR * need.rows and limit != "fixed":
            limit = "rare" if job.min_per_class and size.rows > need.rows else limit
            reached = f", and a half-width of {size.half_width:.3g}" * job.keeps_sets
            short.setdefault("coarse" if limit == "cap" else limit, []).append(
                f"{pick.name} has {size.rows:,} rows, not {need.rows:,}{reached}"
            )
        if is_rough(job, effective):
            rough.append(pick.name)
    for limit, sets in short.items():
        cause, remedy = causes[limit]
        yield Notice(code="size", message=f"{cause}: {'; '.join(sets)}.", remedy=remedy, unmet=True)
    if rough:
        yield few_errors(" and ".join(rough))
    held, surplus = sum(pick.rows for pick in picks), report.excluded.get("surplus", 0)
    if job.time and surplus > held:
        yield Notice(
            code="surplus",
            message=f"{surplus:,} rows in the held-out windows are unused, and {held:,} used.",
            remedy=f"To use them, {fewer_excluded(job, 'surplus')}.",
        )
    if job.time and report.sizes["train"].rows < max((pick.rows for pick in picks), default=0):
        yield Notice(
            code="small_train",
            message=f"Train has {report.sizes['train'].rows:,} rows, fewer than a held-out set.",
            remedy="Set later cutoffs with --validation-from and --test-from, or leave out --time.",
        )


def is_rough(job: Job, effective_rows: float) -> bool:
    errors = effective_rows * min(job.expected_accuracy, 1 - job.expected_accuracy)
    return errors < _LEAST_EXPECTED_ERRORS and not job.metric_sd


def few_errors(sets: str) -> Notice:
    return Notice(
        code="few_errors",
        message=f"Fewer than {_LEAST_EXPECTED_ERRORS} independent errors are expected in {sets}, "
        "so the half-width is only rough.",
        remedy="Hold out more, or report the interval that `kinsplit score` gives.",
    )


def _more_groups(job: Job, report: Report) -> str:
    if job.roll_forward:
        return "Accept it, or roll forward later, when more rows have come."
    if job.time:
        remedies = ["give earlier cutoffs with --validation-from and --test-from"]
        if job.hold_out_old_groups:
            remedies.append("raise --max-held-out-share, which limits the old groups too")
        elif "outside_window" in report.excluded:
            remedies.append("pass --hold-out-old-groups")
        return f"Accept it, or {', or '.join(remedies)}."
    return f"Accept it, or raise --max-group-rows{' or --threshold' * job.has_vectors}."


def _unchecked(job: Job, report: Report) -> Iterator[Notice]:
    assert report.guarantee
    whole = coverage.total(report.guarantee.coverage.values())
    if coverage.is_unchecked(job, whole):
        yield Notice(
            code="no_ties",
            message="Nothing ties the held-out rows to others, so related images can be in "
            "different splits.",
            remedy="Pass --embeddings or --group-by.",
            unmet=True,
        )
    elif whole.unchecked > _MOST_UNCHECKED * whole.rows:
        yield Notice(
            code="unchecked_rows",
            message=f"{whole.unchecked:,} of the {whole.rows:,} rows that are scored have no "
            "key's value and no known pair, so their related images can train.",
            remedy="Pass --embeddings, fill in the keys, or keep such rows out of the held-out "
            "sets with --train-only.",
        )


def _groups(job: Job, report: Report) -> Iterator[Notice]:
    groups, rows = report.groups, report.inputs.rows
    assert groups is not None
    if groups.never_held_out_share <= _MOST_NEVER_HELD_OUT:
        return
    never = f"{groups.never_held_out_share:.1%} of the rows can never be held out"
    if groups.giants:
        remedies = ["raise --threshold to break chains"] * job.has_vectors
        remedies += ["pass --giant-groups cut"] * (
            job.has_vectors and job.giant_groups != "cut" and not job.folds
        )
        remedies += ["check --group-by for placeholder values"] * bool(job.group_by)
        yield Notice(
            code="giant_groups",
            message=f"{never}: {groups.giant_rows / rows:.1%} are in {groups.giants:,} giant "
            f"group{'s' * (groups.giants > 1)} of over {groups.max_group_rows:,} rows, kept in "
            f"train. The largest is group {groups.largest}, with {groups.largest_rows:,} rows.",
            remedy=f"{', or '.join(['Raise --max-group-rows', *remedies])}.",
        )
    else:
        yield Notice(
            code="kept_in_train",
            message=f"{never}: train keeps a group of each class, and any dominant one.",
            remedy="Add groups, or pass --no-stratify if train need not have every class.",
        )


def _search(job: Job, report: Report) -> Iterator[Notice]:
    recall = report.recall
    if recall and recall.value is not None and recall.value < _LEAST_RECALL:
        yield Notice(
            code="low_recall",
            message=f"The search found {recall.value:.1%} of the held-out rows' pairs. The seal "
            "repairs what it checks, but groups within train are less complete.",
            remedy=f"Raise --search-recall from {job.search_recall:g}.",
        )


def _references(job: Job, report: Report) -> Iterator[Notice]:
    for own in report.references:
        if own.bad_vectors:
            yield Notice(
                code="partial_reference",
                message=f"{own.name}: {own.bad_vectors:,} vectors are missing, zero or not finite, "
                "so copies of those images are not kept out.",
                remedy="Embed them again.",
            )
        if own.keys and (lacking := [key for key in job.group_by if key not in own.keys]):
            yield Notice(
                code="partial_reference",
                message=f"{own.name} has no value of {' or '.join(map(repr, lacking))}, so "
                f"it keeps rows out by {' and '.join(map(repr, own.keys))} alone.",
                remedy="If it has such columns under other names, rename them.",
            )


def _history(job: Job, report: Report) -> Iterator[Notice]:
    if not (previous := report.previous):
        return
    if previous.new_test_set:
        test, cause = previous.changes["test"], "--roll-forward drew the test set again"
        if previous.merged:
            cause = (
                f"The test set avoids what {len(previous.merged) + 1:,} splits have used, so it "
                f"keeps {test.kept:,} rows of {previous.output} and adds {test.added:,}"
            )
        yield Notice(
            code="new_test_set",
            message=f"{cause}, and it is a new one.",
            remedy="Score earlier models on it again before you compare.",
        )
    if previous.late_rows:
        yield Notice(
            code="late_rows",
            message=f"{previous.late_rows:,} rows that came after the draw lie after the first "
            "cutoff, and are excluded so that the held-out sets stay the same.",
            remedy="To use them, pass --roll-forward, which draws a new test set.",
        )
    train, drawn = previous.changes["train"], sum(previous.changes[n].added for n in _HELD_OUT)
    assert report.guarantee
    unseen = report.guarantee.unseen_trained_rows if job.has_vectors else previous.absent_rows
    if drawn and min(unseen, train.removed) > _MOST_GONE * train.kept:
        yield Notice(
            code="replaced_rows",
            message=f"{train.removed:,} rows have left train, and {drawn:,} are newly held out. "
            "If those are the same images under other ids, they leak.",
            remedy="Check that the ids have not changed, or give the old vectors as a reference.",
        )
    if previous.changed_rows > train.kept / 2:
        yield Notice(
            code="changed_vectors",
            message=f"{previous.changed_rows:,} training rows have other vectors than before. If "
            "another model made them, copies of rows that were deleted earlier cannot be seen.",
            remedy="Give the deleted images' new vectors as a reference, if you have them.",
        )
    if previous.suspect_rows > max(drawn, 1) / 4:
        yield Notice(
            code="suspect_rows",
            message=f"{previous.suspect_rows:,} rows may be copies of training rows that were "
            "deleted or replaced, and are never held out.",
            remedy="Nothing leaks. If they are no copies, top-ups lean towards unusual images.",
        )
    if previous.bridges:
        first = previous.bridges[0]
        by = f" by {', '.join(repr(name[:60]) for name in first.by[:3])}" * bool(first.by)
        yield Notice(
            code="bridges",
            message=f"{previous.bridged_rows:,} held-out rows are now tied to an earlier split and "
            f"are retired, such as {first.retired[:60]!r}{by}.",
            remedy="Compare scores on the rows that are kept. The report lists the bridges.",
        )


def _listed(count: int, examples: Sequence[str | None]) -> str:
    names = ", ".join(repr(name and name[:30]) for name in examples[:3])
    return f"{count:,}" + f" ({names}{', ...' * (count > 3)})" * bool(examples)


def _classes(job: Job, column: str, balance: Balance, *, is_multi_hot: bool) -> Iterator[Notice]:
    drawn = [name for name in _HELD_OUT if name in balance.missing and name not in job.fixed_sets]
    off = [name for name in drawn if balance.distance[name] > _MOST_CLASS_DISTANCE]
    names = {own.value for own in balance.classes if own.value}
    if balance.kind == "list" and names == {"0", "1"} and not is_multi_hot:
        yield Notice(
            code="flag_lists",
            message=f"The lists of {column!r} hold only 0 and 1. They differ in length, and so "
            "are read as labels and not as multi-hot flags.",
            remedy="If they are flags, give all one length.",
        )
    # Weights make up for the shares that a minimum bends.
    if off and balance.stratified and not job.min_per_class:
        distances = " and ".join(f"{balance.distance[name]:.3f} in {name}" for name in off)
        where = "the time windows" if job.time else "the groups"
        yield Notice(
            code="class_shares",
            message=f"The shares of {column!r} are as near the corpus's as {where} allow: the "
            f"class distance is {distances}.",
            remedy="Compare scores class by class, or pass --no-stratify to accept the mix.",
            unmet=True,
        )
    if balance.alike_classes:
        yield input_notices.alike_classes(column, balance)
    if balance.holds_out_classes:
        return
    are_numbers = balance.kind == "class" and all(re.match(r"-?[\d.]+$", name) for name in names)
    if column == job.label and balance.single_group_classes and not job.no_stratify:
        yield Notice(
            code="single_group_classes",
            message=f"Classes of {column!r} that live in one group cannot be both trained on and "
            f"held out: {_listed(balance.single_group_classes, balance.single_group_examples)}.",
            remedy="Add groups of these classes, or merge them into others."
            + " If it is a quantity, pass --label-type number." * are_numbers,
        )
    lacking = [
        f"{name} lacks {_listed(count, balance.missing_examples[name])}"
        for name, count in balance.missing.items()
        if count
    ]
    if lacking:
        yield Notice(
            code="missing_classes",
            message=f"Of the {balance.class_count:,} classes of {column!r}, {'; '.join(lacking)}.",
            remedy="Leave them out of per-class scores, or add groups of these classes.",
        )
