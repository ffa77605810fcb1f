"""Reports as rows of text, for the terminal and the page alike. The first row is the header."""

from collections.abc import Sequence

from kinsplit.inspection_reports import AuditReport, CalibrationReport, Threshold
from kinsplit.report import Balance, Pair, Report, Size

Table = list[list[str]]
_BAND, _MOST_PAIRS_A_BAND = 5, 6


def printable(text: str) -> str:
    """Text from the data may hold escape codes, which a terminal would obey."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def brief(text: str | None, most: int = 60) -> str:
    """One line of at most so many characters."""
    own = printable(text[: most + 1]).replace("\n", "\\n") if text is not None else "(none)"
    return own if len(own) <= most else own[: most - 1] + "…"


def shortened(text: str | None, most: int) -> str:
    """As `brief`, but without its middle: names often differ only at the end."""
    own = brief(text, 10_000)
    return own if len(own) <= most else f"{own[: most // 2]}…{own[1 - most // 2 :]}"


def number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)


def filled(table: Table) -> Table:
    """Without the columns that are empty."""
    columns = [own for own in zip(*table, strict=True) if any(own[1:])]
    return [list(row) for row in zip(*columns, strict=True)]


def _size(name: str, size: Size, distance: float | None) -> list[str]:
    return [
        name,
        f"{size.rows:,}",
        f"{size.groups:,}",
        number(size.effective_rows and int(size.effective_rows + 1e-6), ","),
        number(size.half_width, ".4f"),
        number(size.independent_half_width, ".4f"),
        number(distance, ".4f"),
        f"{size.cutoff:%Y-%m-%d %H:%M}" if size.cutoff else "",
    ]


def sizes(report: Report | AuditReport) -> Table:
    header = ["", "rows", "groups", "effective", "half-width", "at rho 0", "class distance", "from"]
    rows = [[*header, "duplicates"]]
    for name, size in report.sizes.items():
        balances = (own for own in report.balance.values() if not own.holds_out_classes)
        distances = [own.distance[name] for own in balances if name in own.distance]
        is_audit = isinstance(report, AuditReport)
        has_pairs = report.settings["threshold"] or report.settings["pairs"]
        twins = (
            report.duplicates.get(name) if isinstance(report, AuditReport) and has_pairs else None
        )
        if name != "excluded" and (size.rows or not is_audit):
            rows.append([*_size(name, size, max(distances, default=None)), number(twins, ",")])
    return filled(rows)


def leaks(report: AuditReport) -> Table:
    """A way of leaking that was not checked has no column."""
    settings = report.settings
    checked = {
        "by_pair": settings["threshold"] or settings["pairs"],
        "by_key": settings["group_by"],
        "by_chain": settings["threshold"] or settings["pairs"] or settings["group_by"],
        "by_time": settings["time"],
    }
    ways = [way for way, is_checked in checked.items() if is_checked]
    return [["", "leaking", "share", *(way.replace("_", " ") for way in ways)]] + [
        [name, f"{own.rows:,}", f"{own.share:.2%}", *(f"{getattr(own, way):,}" for way in ways)]
        for name, own in report.leaks.items()
    ]


def thresholds(report: CalibrationReport, rows: Sequence[Threshold]) -> Table:
    """`~` marks an estimate, and `>=` one that errs low."""
    keys = [f"same {brief(key, 16)}" for key in report.settings["group_by"]]
    table = [
        ["threshold", "pairs", "in groups", "largest", "in giants", "same label", *keys, "known"]
    ]
    for own in rows:
        about, least = ("~", ">=") if "pairs" in own.estimated else ("", "")
        agreements = (own.label_agreement, *own.key_agreement.values())
        known = f"{own.known_found} of {report.known_pairs}" * bool(report.known_pairs)
        table.append(
            [
                f"{own.threshold:.2f}"
                if round(own.threshold, 2) == own.threshold
                else f"{own.threshold:g}",
                f"{about}{own.pairs:,}",
                f"{about}{own.grouped_share:.1%}",
                f"{least}{own.largest_group:,}",
                f"{about}{own.giant_share:.1%}",
                *("" if share is None else f"{about}{share:.1%}" for share in agreements),
                "~" * ("known_found" in own.estimated) + known,
            ]
        )
    return filled(table)


def classes(balance: Balance, most: int) -> Table:
    names = [
        n
        for n in ("corpus", "train", "validation", "test")
        if n in balance.distance or n == "corpus"
    ]
    names = [name for name in names if any(own.rows.get(name) for own in balance.classes)]
    return [["class", *names]] + [
        [brief(own.value), *(f"{own.rows[name]:,}" for name in names)]
        for own in balance.classes[:most]
    ]


def repair_title(report: AuditReport) -> str:
    return (
        f"To repair it, {'keeping the' if report.repair_keeps_sets else 'with new'} held-out sets"
    )


def audit_notes(report: AuditReport) -> dict[str, str]:
    notes = {}
    if report.labels and report.labels.pairs:
        notes["Labels"] = (
            f"The labels disagree in {report.labels.disagreeing:,} of the {report.labels.pairs:,} "
            f"pairs that have a {'sampled ' * (report.seal == 'sample')}held-out row."
        )
    if rows := report.sizes["excluded"].rows:
        notes["No set"] = f"{rows:,} rows are in no set. They still tie groups together."
    return notes


def run_notes(report: Report) -> list[tuple[str, str]]:
    groups, recall, notes = report.groups, report.recall, []
    assert groups
    if report.folds:
        notes.append(("Folds", ", ".join(f"{own.rows:,}" for own in report.folds) + " rows"))
    if report.excluded:
        notes.append(("Excluded", ", ".join(f"{n:,} {r}" for r, n in report.excluded.items())))
    for name, change in report.previous.changes.items() if report.previous else ():
        counts = [f"{rows:,} {fate}" for fate, rows in change if rows]
        notes += [(name.capitalize(), ", ".join(counts))] * bool(counts)
    if report.previous and (suspects := report.previous.suspect_rows):
        notes.append(("Copies", f"{suspects:,} rows may pair with deleted training rows."))
    notes += [("Reference", f"{r.matched_rows:,} rows match {r.name}") for r in report.references]
    for column, balance in report.balance.items():
        if balance.holds_out_classes:
            notes.append(("Classes", f"{column!r} is the group, so whole classes are held out."))
    if vault := report.settings["vault"]:
        notes.append(("Vault", f"The labels and places of the test groups are in {vault} alone."))
    tied = f"{groups.rows_in_groups:,} rows are tied to another."
    notes.append(("Groups", f"{tied} The largest group has {groups.largest_rows:,}."))
    if recall:
        found = f"{recall.pairs - recall.missed_pairs:,} of the {recall.pairs:,} pairs"
        measured = f"{recall.value or 0:.4f}: the search joined {found} that the seal then saw."
        notes.append(("Recall", measured if recall.pairs else "No held-out row has a pair."))
    return notes


def calibration_notes(report: CalibrationReport) -> list[str]:
    note = (
        f"Figures marked ~ or >= come from a sample: at most {report.compared_rows:,} rows "
        "were compared with every row."
    )
    return [note] * any(own.estimated for own in report.thresholds)


def bands(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    """A few pairs of each five hundredths of the cosine, the least similar first."""
    found: dict[str, list[Pair]] = {}
    for pair in pairs:
        low = min(int(pair.similarity * 100 + 1e-5), 99) // _BAND * _BAND
        found.setdefault(f"{low / 100:.2f} to {(low + _BAND) / 100:.2f}", []).append(pair)
    most = _MOST_PAIRS_A_BAND
    return {
        name: [own[n * len(own) // most] for n in range(most)] if own[most:] else own
        for name, own in found.items()
    }
