"""The report's account of a continued split."""

import os
from collections.abc import Iterator

from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.incremental.previous import Previous
from kinsplit.incremental.recall import Recalled
from kinsplit.incremental.remember import Remembered
from kinsplit.job import Job
from kinsplit.output.stage import Published
from kinsplit.report import Bridge, Change, Continuation, Notice, Report, Scoring
from kinsplit.runtime import access, exchange, store


def continuation(
    job: Job,
    previous: Previous,
    recalled: Recalled,
    published: Published,
    remembered: Remembered,
    bridges: list[Bridge],
    suspect_rows: int,
) -> Continuation:
    changes = {}
    for name in SPLITS[:EXCLUDED]:
        kept, retired = (remembered.changes[f"{name} {fate}"] for fate in ("kept", "retired"))
        removed = previous.report.sizes[name].rows - kept - retired
        added = published.rows[name] - kept
        changes[name] = Change(kept=kept, added=added, removed=removed, retired=retired)
    old_test = previous.report.sizes["test"].fingerprint
    is_redrawn = job.roll_forward or bool(previous.merged)
    return Continuation(
        output=previous.output,
        fingerprint=previous.report.fingerprint,
        new_test_set=is_redrawn and remembered.fingerprints.get("test") != old_test,
        new_rows=recalled.new_rows,
        absent_rows=exchange.count(recalled.absent),
        has_exact_values=previous.key_forms != ["canonical"],
        fresh_rows=recalled.fresh_rows * job.has_vectors,
        late_rows=published.late_rows,
        changes=changes,
        bridged_rows=remembered.changes["bridged"],
        bridges=bridges,
        merged={split.output: split.report.fingerprint for split in previous.merged},
        deleted_codes=exchange.count(recalled.deleted.codes),
        changed_rows=recalled.changed_rows,
        suspect_rows=suspect_rows,
    )


def ledger_of(output: str, report: Report) -> str:
    """The default one of an output that now lies at this URL."""
    assert report.scoring
    # Such as `latest`.
    output = os.path.realpath(output) if os.path.islink(output) else output
    if (recorded := report.scoring.ledger) is None:
        return f"{output}.ledger"
    folder, _, name = recorded.rpartition("/")
    beside = f"{output.rpartition('/')[0]}/{name}"
    if beside == recorded or folder != report.output.rpartition("/")[0]:
        return recorded
    # A folder of splits may have been moved as a whole, or one split copied out of it.
    is_left = not (access.protocol(recorded) or store.exists(beside)) and store.exists(recorded)
    return recorded if is_left else beside


def scoring(
    job: Job, fingerprint: str, previous: Previous | None, fingerprints: dict[str, str]
) -> Scoring:
    """A count goes on while the test set does."""
    old = previous and previous.report.scoring
    budget = job.test_budget or (old.test_budget if old else 1)
    if previous and old:
        test = previous.report.sizes["test"].fingerprint
        if job.keeps_sets or (test and test == fingerprints.get("test")):
            ledger = ledger_of(previous.output, previous.report)
            return Scoring(since=old.since, ledger=ledger, test_budget=budget)
    return Scoring(since=fingerprints.get("test", fingerprint), ledger=None, test_budget=budget)


def published_before(job: Job, previous: Previous | None) -> Iterator[Notice]:
    if not (job.vault and previous):
        return
    has_vault = previous.report.settings["vault"]
    if not has_vault or previous.report.format_version == 1:
        shown = (
            "has format 1, so it shows the places"
            if has_vault
            else "has no vault, so it shows the labels"
        )
        yield Notice(
            code="published_labels",
            message=f"{previous.output} {shown} of its test rows.",
            remedy="Keep it where the vault's readers alone can read it.",
        )
