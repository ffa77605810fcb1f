"""A report on one screen, as plain text."""

import textwrap
from collections.abc import Sequence

from pydantic import BaseModel
from rich.filesize import decimal

from kinsplit.inspection_reports import AuditReport, CalibrationReport
from kinsplit.presenting import tables
from kinsplit.presenting.tables import Table, brief, printable
from kinsplit.report import Findings, Notice, Report

_WIDTH = 100
_SHOWN_STEP = 5


def as_json(answer: BaseModel) -> str:
    return answer.model_dump_json(indent=2, ensure_ascii=True)


def entry(title: str, text: str) -> str:
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=f"{title:<11}",
        subsequent_indent=" " * 11,
        break_long_words=False,
        break_on_hyphens=False,
    )


def aligned(table: Table) -> list[str]:
    """With an empty line after it."""
    first, *others = zip(*table, strict=True)
    width = max(10, *map(len, first))
    cells = ([cell.rjust(max(map(len, own))) for cell in own] for own in others)
    lines = zip((name.ljust(width) for name in first), *cells, strict=True)
    return [*("  ".join(line).rstrip() for line in lines), ""]


def warned(warnings: Sequence[Notice]) -> list[str]:
    return [entry("Warning", f"{own.message} {own.remedy}") for own in warnings]


def _ending(report: Findings) -> list[str]:
    page = [entry("Page", f"{report.output}/report.html")] * bool(report.output)
    return page + warned(report.warnings)


def _rough(count: int) -> str:
    return f"{float(f'{count:.2g}'):,.0f}"


def _plan(report: Report) -> list[str]:
    inputs, plan = report.inputs, report.plan
    vectors = f"{inputs.dimensions:,} dimensions" if inputs.dimensions else "no vectors"
    rows = f"about {_rough(inputs.rows)}" if inputs.rows_are_estimated else f"{inputs.rows:,}"
    lines = [
        "Dry run: the headers are in order, and nothing was written.",
        entry(
            "Input",
            f"{rows} rows in {inputs.shards:,} shards, {vectors}, {decimal(inputs.bytes)}",
        ),
        entry(
            "Held out", f"about {plan.held_out_rows:,} rows; groups make the formula's sets larger"
        ),
    ]
    if plan.cells:
        how = "exact" if plan.cells == 1 else f"{plan.cells:,} cells"
        lines.append(entry("Search", f"{how}, about {plan.search_comparisons:.1e} comparisons"))
        lines.append(entry("Seal", f"about {plan.seal_comparisons:.1e} comparisons"))
    hours = f"{plan.core_hours:,.0f}" if plan.core_hours >= 10 else f"{plan.core_hours:.2g}"
    estimates = {
        "Reads": f"{decimal(plan.read_bytes)} of input",
        "Scratch": f"{decimal(plan.scratch_bytes)} in {report.settings['work']}",
        "Tasks": f"{_rough(plan.tasks)}, which write {_rough(plan.objects)} objects "
        f"and make {_rough(plan.requests)} requests",
        "Memory": f"{decimal(plan.worker_bytes)} for each one-thread worker",
        "Time": f"{hours} core-hours",
    }
    return lines + [entry(title, f"about {text}") for title, text in estimates.items()]


def summary(report: Report) -> str:
    if report.guarantee is None:
        return "\n".join(_plan(report) + warned(report.warnings))
    title, notes = (
        f"{report.inputs.rows:,} rows split into {report.output}",
        tables.run_notes(report),
    )
    if report.unchanged:
        title = f"Nothing changed, so no new split is written. The latest is {report.output}"
        notes = []
    lines = [printable(title), "", *aligned(tables.sizes(report))]
    notes = [*notes, ("Guarantee", report.guarantee.statement)]
    return "\n".join([*lines, *(entry(*own) for own in notes), *_ending(report)])


def of_audit(report: AuditReport) -> str:
    lines = [entry("Passed" if report.passed else "Leaks", report.verdict), ""]
    lines += aligned(tables.leaks(report)) + aligned(tables.sizes(report))
    lines += [entry(*own) for own in tables.audit_notes(report).items()]
    leaks = any(own.rows for own in report.leaks.values())
    if leaks:
        where = f"{report.output}/leaks has each leaking row with its closest partner."
        lines.append(
            entry("Rows", where if report.output else "--output lists them, and a repair.")
        )
    lines += _ending(report)
    if report.repair:
        lines += ["", f"{tables.repair_title(report)}:", f"  {printable(report.repair)}"]
    return "\n".join(lines).rstrip()


def of_calibration(report: CalibrationReport) -> str:
    best, given = report.suggested_threshold, report.settings["threshold"]
    rows = [
        own
        for n, own in enumerate(report.thresholds)
        if not (n and round(own.threshold * 100) % _SHOWN_STEP)
        or own.threshold in (given, 0.98)
        or (best and abs(own.threshold - best) < 0.015)
    ]
    lines = aligned(tables.thresholds(report, rows))
    if pairs := [own[len(own) // 2] for own in tables.bands(report.examples.pairs).values()]:
        cells = [
            [
                f"{p.similarity:.3f}",
                *(brief(v, 22) for r in (p.a, p.b) for v in (r.id, r.label or "")),
            ]
            for p in pairs
        ]
        lines += aligned(tables.filled([["cosine", "id", "label", "id", "label"], *cells]))
    lines += [entry("Estimates", note) for note in tables.calibration_notes(report)]
    lines.append(entry(f"Try {best:g}" if best else "No choice", report.reason))
    if not (report.output and report.settings["image_column"]):
        lines.append(entry("By eye", "--output and --image-column show sample pairs side by side."))
    return "\n".join(lines + _ending(report))
