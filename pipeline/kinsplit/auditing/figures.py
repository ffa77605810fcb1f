"""The audit's figures, its verdict and its warnings."""

from collections.abc import Iterator
from typing import Any

from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.auditing.given import Given
from kinsplit.auditing.judging import WAYS, Judged
from kinsplit.errors import InputError, UnsplittableError
from kinsplit.inspection_reports import Leaks
from kinsplit.inspections import Audit
from kinsplit.output import coverage, figures, input_notices, overview
from kinsplit.report import Inputs, Notice, Report, Size
from kinsplit.seal import cost

_HELD_OUT = SPLITS[1:EXCLUDED]
_HOW = {
    "by_pair": "by a near-duplicate",
    "by_key": "by a shared key",
    "by_chain": "through a chain of those",
    "by_time": "by not being later",
}


def sizes(job: Audit, given: Given, judged: Judged) -> dict[str, Size]:
    found = {}
    for code, name in enumerate(SPLITS):
        rows, fields = given.rows[name], figures.span(given.times, name)
        if rows and name in _HELD_OUT:
            fields |= figures.precision(job, rows, judged.sums.squares[code])
        found[name] = Size(rows=rows, groups=judged.sums.groups[code], **fields)
    return found


def leaks(job: Audit, given: Given, judged: Judged, is_sample: bool) -> dict[str, Leaks]:
    for name in SPLITS[:EXCLUDED]:
        if 0 < given.rows[name] == judged.counts[f"{name} bad"]:
            raise InputError(f"No {name} row has a usable vector, so nothing can be compared.")
    found = {}
    for name in (name for name in _HELD_OUT if given.rows[name]):
        fields: dict[str, Any] = {way: judged.counts[f"{name} {way}"] for way in ("rows", *WAYS)}
        fields["share"] = share = fields["rows"] / given.rows[name]
        if is_sample:
            sampled, leaking = (judged.counts[f"{name} {n}"] for n in ("sampled", "sampled_leaks"))
            fields["sampled_rows"] = sampled
            fields["estimated_share"] = max(share, leaking / max(1, sampled))
            fields["share_bound"] = max(share, cost.leak_bound(sampled, leaking, job.confidence))
        curve = overview.curve(judged.pair_counts[SPLITS.index(name)], job.threshold)
        found[name] = Leaks(**fields, curve=curve)
    return found


def is_within(job: Audit, found: dict[str, Leaks]) -> bool:
    return all((own.estimated_share or own.share) <= job.max_leaked_share for own in found.values())


def _unchecked(job: Audit, judged: Judged, name: str) -> int:
    """An audit of time alone checks the rows that have one."""
    if job.has_vectors or job.link_names:
        return judged.coverage[name].unchecked
    return judged.counts[f"{name} undated"]


def _lack(job: Audit) -> str:
    has_ties = job.has_vectors or job.link_names
    return "no usable vector, key's value or known pair" if has_ties else "no time"


def refuse_unchecked(job: Audit, given: Given, judged: Judged) -> None:
    """For an audit that would pass. Train counts too: what leaks to its blind rows is unseen."""
    for name, unknown in reversed(list(zip(SPLITS, given.unknown_ids, strict=False))):
        unchecked = _unchecked(job, judged, name) if given.rows[name] else 0
        if unknown + unchecked <= job.max_unchecked_share * (rows := unknown + given.rows[name]):
            continue
        causes = {"an id that the corpus lacks": unknown, _lack(job): unchecked}
        listed = " and ".join(f"{count:,} have {cause}" for cause, count in causes.items() if count)
        enough = min(100, 100 * (unknown + unchecked) // rows + 1) / 100
        raise UnsplittableError(
            f"The audit cannot pass: of the {rows:,} {name} rows, {listed}, so "
            f"{(unknown + unchecked) / rows:.1%} were not checked, and the limit is "
            f"{100 * job.max_unchecked_share:g}%. Correct the ids or add what is missing, or "
            f"accept it with --max-unchecked-share {enough:g}."
        )


def verdict(
    job: Audit,
    inputs: Inputs,
    given: Given,
    judged: Judged,
    found: dict[str, Leaks],
    origin: Report | None,
) -> str:
    claims = []
    for name, own in reversed(found.items()):
        if own.rows:
            ways = [
                f"{getattr(own, way):,} {how}" for way, how in _HOW.items() if getattr(own, way)
            ]
            claims.append(
                f"{'At least ' * (own.sampled_rows is not None)}{own.rows:,} of "
                f"{given.rows[name]:,} {name} rows ({own.share:.2%}) leak: {', '.join(ways)}."
            )
        else:
            claims.append(f"No leak was found in the {given.rows[name]:,} {name} rows.")
        if bad := judged.counts[f"{name} bad"]:
            claims.append(f"{bad:,} of them have no usable vector, and were not compared.")
        if unchecked := _unchecked(job, judged, name):
            claims.append(f"{unchecked:,} of them have {_lack(job)}, and were not checked.")
        if unknown := given.unknown_ids[SPLITS.index(name)]:
            claims.append(f"{unknown:,} more {name} ids are in no row, and were not checked.")
        if own.share_bound is not None:
            claims.append(
                f"Only {own.sampled_rows:,} were compared with every row: about "
                f"{own.estimated_share:.2%} leak, and with {100 * job.confidence:g}% confidence "
                f"at most {own.share_bound:.2%}."
            )
    if "train" in judged.coverage and (
        blind := _unchecked(job, judged, "train") + given.unknown_ids[0]
    ):
        claims.append(f"{blind:,} train rows are unknown or have {_lack(job)}.")
    held = coverage.total(judged.coverage[name] for name in found)
    checked = [f"pairs at a cosine of {job.threshold} or more"] if job.has_vectors else []
    checked += [
        f"{key!r} in {rows:,} of {held.rows:,} held-out rows" for key, rows in held.with_key.items()
    ]
    if job.pairs:
        checked.append(f"{sum(pairs.ties for pairs in inputs.pairs):,} known pairs")
    if job.time:
        dated = held.rows - sum(judged.counts[f"{name} undated"] for name in found)
        checked.append(f"time in {dated:,} of {held.rows:,} held-out rows")
    claims.append(f"Checked: {', '.join(checked)}.")
    if given.unlisted_rows:
        claims.append(f"{given.unlisted_rows:,} rows are not in --splits, and count as in no set.")
    if origin and origin.folds:
        claims.append("The folds were not checked against each other.")
    claims += coverage.about_row_order(inputs)
    if job.max_leaked_share and any(own.rows for own in found.values()):
        within = "within" if is_within(job, found) else "above"
        claims.append(f"That is {within} the {100 * job.max_leaked_share:g}% that is allowed.")
    return " ".join(claims)


def about_origin(job: Audit, origin: Report | None) -> Iterator[Notice]:
    """`origin` is the report of the kinsplit output that is audited."""
    if origin and origin.settings["vault"] and job.label:
        yield Notice(
            code="published_labels",
            message="The split hides its test labels in a vault, and this audit shows some.",
            remedy="Keep the audit where the vault's readers alone can read it.",
        )
    if origin and origin.groups and origin.groups.cut_giants:
        yield Notice(
            code="cut_giants",
            message="The split cut its giants, and so lets chains cross.",
            remedy="If that is meant, only pairs, keys and times should be clean.",
        )


def notices(job: Audit, given: Given, judged: Judged) -> Iterator[Notice]:
    if bad := sum(judged.counts[f"{name} bad"] for name in SPLITS[:EXCLUDED]):
        yield Notice(
            code="bad_embedding",
            message=f"{bad:,} rows of the sets have vectors that are missing, zero or not finite, "
            "so their near-duplicates are not seen.",
            remedy="Embed them again.",
        )
    if job.time and given.undated_rows:
        yield Notice(
            code="undated_rows",
            message=f"{given.undated_rows:,} rows of the sets have no time, so their order is not "
            "checked.",
            remedy="Date them, or leave them out of the sets.",
        )
    if given.unlisted_rows:
        yield Notice(
            code="unlisted_rows",
            message=f"{given.unlisted_rows:,} rows are not in --splits, and count as in no set.",
            remedy="If they train, list them: what is tied to them alone is no leak here.",
        )
    if unknown := sum(given.unknown_ids):
        yield Notice(
            code="unknown_ids",
            message=f"{unknown:,} ids of --splits are in no row, and are not checked.",
            remedy="Check their spelling, and that --metadata names the whole corpus.",
        )
    for column, own in judged.balance.items():
        if own.alike_classes:
            yield input_notices.alike_classes(column, own)
