"""The report's sections, from what the plan foretold and what the final check counted."""

from typing import Any

from kinsplit.assignment import sizing
from kinsplit.assignment.rules import REASONS, SPLITS
from kinsplit.job import Job
from kinsplit.output.check_rows import fold_name
from kinsplit.output.claim import Claim
from kinsplit.output.stage import Published
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.times import moment
from kinsplit.report import (
    Balance,
    Fold,
    Groups,
    Inputs,
    Plan,
    Recall,
    Report,
    Search,
    Size,
)
from kinsplit.seal.rounds import Sealed
from kinsplit.search.fit import Fit
from kinsplit.version import __version__


def planned(job: Job, corpus: Corpus, claim: Claim, plan: Plan) -> Report:
    """The report of a dry run."""
    return Report(
        kinsplit_version=__version__,
        fingerprint=claim.fingerprint,
        output=job.output,
        settings=job.stated(),
        inputs=Inputs(
            rows=corpus.rows,
            rows_are_estimated=corpus.is_guess,
            shards=len(corpus.shards),
            bytes=corpus.bytes,
            dimensions=corpus.width,
        ),
        plan=plan,
    )


def inspected(plan: Report, inputs: dict[str, Any]) -> dict[str, Any]:
    """The fields that the report of `audit` or `calibrate` has from the plan."""
    own = plan.model_dump(include={"kinsplit_version", "fingerprint", "output", "settings"})
    return own | {"inputs": plan.inputs.model_copy(update=inputs)}


def results(
    job: Job, fit: Fit | None, sealed: Sealed, published: Published, fingerprints: dict[str, str]
) -> dict[str, Any]:
    """The sections that a finished run adds to its plan."""
    sections: dict[str, Any] = {
        "sizes": {
            name: _size(job, name, sealed, published, fingerprints.get(name)) for name in SPLITS
        },
        "folds": [
            Fold(rows=published.rows[name], **span(published.times, name))
            for name in map(fold_name, range(job.folds or 0))
        ],
        "excluded": {name: published.rows[name] for name in REASONS if published.rows[name]},
        "train_only": published.train_only,
        "groups": _groups(sealed, published),
        "balance": _balance(job, sealed, published),
    }
    if fit:
        pairs, missed = sealed.rounds[0].pairs, sealed.rounds[0].missed_pairs
        value = 1 - missed / pairs if pairs else None
        sections["recall"] = Recall(value=value, pairs=pairs, missed_pairs=missed)
        sections["search"] = Search(
            exact=fit.cells == 1,
            cells=fit.cells,
            cells_per_row=round(fit.cells_per_row, 2),
            code_length=fit.code_length,
            search_sketch=fit.search_sketch,
            seal_sketch=fit.seal_sketch,
        )
    return sections


def _balance(job: Job, sealed: Sealed, published: Published) -> dict[str, Balance]:
    if not (job.label and sealed.assignment.holds_out_classes):
        return published.balance
    whole = {"holds_out_classes": True, "stratified": False}
    return published.balance | {job.label: published.balance[job.label].model_copy(update=whole)}


def span(times: dict[str, tuple[int, int]], name: str) -> dict[str, Any]:
    return dict(zip(("first_time", "last_time"), map(moment, times.get(name, ())), strict=False))


def precision(job: Job, rows: int, squares: float) -> dict[str, Any]:
    """For a held-out set, given the sum of the squares of its groups' sizes."""
    effective = rows / sizing.design_effect(rows, squares, job.group_correlation)
    return {
        "effective_rows": effective,
        "half_width": sizing.half_width(job, effective),
        "independent_half_width": sizing.half_width(job, rows),
    }


def _size(
    job: Job, name: str, sealed: Sealed, published: Published, fingerprint: str | None
) -> Size:
    rows = published.rows[name]
    fields: dict[str, Any] = {"rows": rows, "groups": published.groups[name]}
    fields |= span(published.times, name)
    for pick in sealed.assignment.picks:
        if pick.name == name:
            fields |= precision(job, rows, published.squares[name]) | {
                "required_effective_rows": pick.need.effective,
                "cutoff": moment(pick.window.start) if job.time else None,
            }
    return Size(**fields, fingerprint=fingerprint)


def _groups(sealed: Sealed, published: Published) -> Groups:
    sizes, limit = sealed.grouping.sizes, sealed.assignment.max_group_rows
    rows = sum(size * count for size, count in sizes.items())
    giants = {size: count for size, count in sizes.items() if size > limit}
    return Groups(
        count=sum(sizes.values()),
        rows_in_groups=rows - sizes.get(1, 0),
        largest=sealed.grouping.largest,
        largest_rows=max(sizes),
        max_group_rows=limit,
        giants=sum(giants.values()),
        giant_rows=sum(size * count for size, count in giants.items()),
        never_held_out_rows=published.never_held_out,
        never_held_out_share=published.never_held_out / (rows - published.rows["filtered"]),
        cut_giants=sum(sealed.cut_giants.values()),
        cut_rows=sum(size * count for size, count in sealed.cut_giants.items()),
    )
