"""What makes a run fail although it has found a split."""

from collections import Counter
from collections.abc import Sequence

from kinsplit.assignment import outlook
from kinsplit.assignment.outlook import Outlook
from kinsplit.assignment.refusals import old_groups_remedy
from kinsplit.assignment.rules import SPLITS, Pick
from kinsplit.errors import UnsplittableError
from kinsplit.job import Job
from kinsplit.output import figures, notices, set_notices
from kinsplit.report import Fold, Report, Size


def enforce(job: Job, report: Report) -> None:
    """Raise `UnsplittableError` if the split is not one that the job accepts."""
    _enforce(job, report, report.previous.late_rows if report.previous else 0)


def foresee(job: Job, plan: Report, picks: Sequence[Pick], ahead: Outlook) -> None:
    """The same before the seal, as far as the counts of an assignment show it."""
    sizes = {name: Size(rows=rows, groups=0) for name, rows in zip(SPLITS, ahead.rows, strict=True)}
    # Where a set has only some of its groups' counted rows, its effective size is not known yet.
    is_whole = not (job.time or job.previous or job.fixed_sets or job.giant_groups == "cut")
    known = [
        pick
        for pick in picks[::-1]
        if sizes[pick.name].rows and (is_whole or not pick.need.effective)
    ]
    for pick in known:
        precision = figures.precision(job, ahead.rows[pick.split], ahead.squares[pick.split])
        sizes[pick.name] = sizes[pick.name].model_copy(update=precision)
    sections = {
        "sizes": sizes,
        "excluded": outlook.by_reason(ahead.excluded),
        "train_only": {"train": ahead.train_only_in_train, **outlook.by_reason(ahead.train_only)},
        "folds": [Fold(rows=rows) for rows in ahead.folds],
    }
    report = plan.model_copy(update=sections)
    warnings = [*plan.warnings, *notices.about_sizes(job, report, known)]
    _enforce(job, report.model_copy(update={"warnings": warnings}), ahead.late_rows)


def _enforce(job: Job, report: Report, late: int) -> None:
    meant = Counter(report.train_only)
    meant.update(filtered=report.excluded.get("filtered", 0), outside_window=late)
    counts = Counter(report.excluded) - meant
    excluded, rows = counts.total(), report.inputs.rows - meant.total()
    by_size = [reason for reason, _ in counts.most_common()]
    reasons = ", ".join(f"{counts[reason]:,} {reason}" for reason in by_size)
    if not report.sizes["train"].rows:
        remedy = "Move the cutoffs later, or leave out --time" if job.time else "Hold out less"
        if job.time and job.fixed_sets:
            remedy = "Train ends before the first row of a fixed set, so leave out --time"
        raise UnsplittableError(
            f"The train set would be empty (excluded: {reasons or 'none'}). {remedy}."
        )
    set_notices.check_folds(job, report)
    if excluded > job.max_excluded_share * rows:
        enough = min(1, (100 * excluded // rows + 1) / 100)
        remedies = ", or ".join(notices.fewer_excluded(job, reason) for reason in by_size[:2])
        remedy = f"Accept it with --max-excluded-share {enough:g}, or {remedies}."
        if by_size[0] == "outside_window" and not (job.hold_out_old_groups or job.keeps_sets):
            old = (
                "If groups last the whole period, hold out old ones too, which still excludes "
                f"about half of the rows: pass {old_groups_remedy(enough)}."
            )
            remedy = old if 2 * excluded > rows else f"{remedy} {old}"
        raise UnsplittableError(
            f"{excluded / rows:.1%} of the rows would be excluded ({reasons}), above the limit of "
            f"{job.max_excluded_share:.0%}. {remedy}"
        )
    unmet = [f"{notice.message} {notice.remedy}" for notice in report.warnings if notice.unmet]
    if job.strict and unmet:
        raise UnsplittableError("\n".join(["With --strict, these are failures:", *unmet]))
