"""The answers about a finished split, as plain text."""

from kinsplit.answers import (
    Estimate,
    Explanation,
    Exported,
    History,
    Link,
    Needed,
    PastRun,
    Placed,
    Score,
    Statistics,
)
from kinsplit.cli.summary import aligned, entry, warned
from kinsplit.presenting.tables import brief, filled, number, printable

_SHOWN_CLASSES = 20


def _row(own: Placed) -> str:
    label = f", labelled {brief(own.label)}" * (own.label is not None)
    group = (
        f"group {own.group} of {own.group_rows:,} rows"
        if own.group_rows > 1
        else "a group by itself"
    )
    place = "" if own.shard is None else f" ({own.shard}, row {own.row})"
    return f"{brief(own.id, 200)}{label}: {own.split}, {group}{place}"


def _link(own: Link) -> str:
    how = f"cosine {own.similarity:.4f}" if own.similarity else f"same {brief(own.key)}"
    how = "a known pair" if how.startswith("same --pairs ") else how
    return f"{'':11}{how} with {brief(own.b, 200)} ({own.b_split})"


def of_explanation(answer: Explanation) -> str:
    lines = [entry("Row", _row(answer.row)), entry("Why", answer.why)]
    if answer.links:
        more = f", of which the first {len(answer.links)}" * (answer.link_count > len(answer.links))
        lines += [entry("Links", f"{answer.link_count:,}{more}:"), *map(_link, answer.links)]
    if answer.other:
        lines.append(entry("Other", _row(answer.other)))
        if answer.chain is None or answer.chain_length is None:
            is_apart = answer.row.group != answer.other.group
            cause = "the two rows are in different groups" if is_apart else "it is in the vault"
            lines.append(entry("Chain", f"None: {cause}."))
        else:
            steps, half = list(map(_link, answer.chain)), len(answer.chain) // 2
            if left_out := answer.chain_length - len(steps):
                steps.insert(half, f"{'':11}... and {left_out:,} more links ...")
            title = f"of length {answer.chain_length:,}, from {brief(answer.row.id, 200)}:"
            lines += [entry("Chain", title), *steps]
    return "\n".join(lines)


def of_size(answer: Needed) -> str:
    text = (
        f"{answer.effective_rows:,.0f} effective rows give a half-width of {answer.half_width:.3g} "
        f"at {100 * answer.confidence:g}% confidence."
    )
    grouped = [f"In such groups that is {answer.rows:,} rows."] * (answer.design_effect > 1)
    return "\n".join([text, *grouped, *warned(answer.warnings)])


def _interval(ends: tuple[float, float] | None) -> str:
    return f"{ends[0]:.4g} to {ends[1]:.4g}" if ends else "unknown"


def _estimate(own: Estimate) -> list[str]:
    errors = (number(error, ".3g") for error in (own.standard_error, own.binomial_standard_error))
    return [f"{own.value:.4g}", _interval(own.interval), *errors, f"{own.effective_rows:,.0f}"]


def of_score(answer: Score) -> str:
    title = f"{answer.rows:,} {answer.split} rows in {answer.units:,} independent units"
    naive = "binomial" if answer.metric == "accuracy" else "by rows"
    table = [
        [
            "",
            "value",
            f"{100 * answer.confidence:g}% interval",
            "standard error",
            naive,
            "effective",
        ]
    ]
    metrics = {name.replace("_", " "): own for name, own in answer.metrics.items()}
    table += [[name, *_estimate(own)] for name, own in metrics.items()]
    classes = answer.classes
    if is_cut := len(classes) > _SHOWN_CLASSES:
        classes = sorted(classes, key=lambda own: -own.rows)[:_SHOWN_CLASSES]
    table += [[f"  {brief(own.label, 24)}", *_estimate(own)] for own in classes]
    lines = [title + ": BIASED" * answer.biased, "", *aligned(table)]
    lines += [entry("Classes", f"--json has all {len(answer.classes):,}.")] * is_cut
    for name, own in metrics.items():
        if base := own.baseline:
            constant = (
                brief(base.prediction)
                if isinstance(base.prediction, str)
                else f"{base.prediction:.4g}"
            )
            lines.append(
                entry(
                    "Baseline",
                    f"{name} {base.value:.4g}, by always predicting {constant}",
                )
            )
        if other := own.against:
            text = (
                f"{name} {other.other:.4g}: a difference of {other.difference:+.4g} "
                f"({_interval(other.interval)}), p = {number(other.p_value, '.3g') or 'unknown'}"
            )
            lines.append(entry("Against", text))
    tries = answer.ledger
    text = f"Candidates tried on validation: {tries.candidates:,}."
    if tries.budget:
        text = f"Scorings of the test set: {tries.spent:,}, with a budget of {tries.budget:,}."
    lines.append(entry("Ledger", text + " These predictions were scored before." * tries.is_repeat))
    return "\n".join(lines + warned(answer.warnings))


def of_statistics(answer: Statistics) -> str:
    lines = [f"Fitted on {answer.fitted_on}: {answer.rows:,} rows", ""]
    if answer.gone_rows:
        lines.insert(1, f"{answer.gone_rows:,} rows have left the corpus, and are left out.")
    if answer.columns:
        table = [["column", "count", "missing", "mean", "std", "median"]]
        for name, own in answer.columns.items():
            figures = (number(value, ".6g") for value in (own.mean, own.std, own.median))
            table.append([brief(name, 30), f"{own.count:,}", f"{own.missing:,}", *figures])
        lines += aligned(filled(table))
    if answer.classes:
        shown = sorted(answer.classes.items(), key=lambda own: -own[1].count)[:_SHOWN_CLASSES]
        cells = [[brief(name, 30), f"{own.count:,}", f"{own.weight:.4f}"] for name, own in shown]
        lines += aligned([["class", "count", "weight"], *cells])
        lines += [entry("Classes", f"--json has all {len(answer.classes):,}.")] * (
            len(answer.classes) > len(shown)
        )
    if pca := answer.pca:
        text = (
            f"{len(pca.components):,} components explain {pca.explained_share:.1%} of the variance."
        )
        lines.append(entry("PCA", f"{text} --json has the mean and the basis."))
    return "\n".join(lines).rstrip()


def _set_of(run: PastRun, name: str) -> str:
    """Its rows, and those that have come and gone."""
    text = f"{run.sizes[name].rows:,}"
    change = run.changes[name] if run.changes else None
    if change and (change.added or change.removed or change.retired):
        return f"{text} (+{change.added:,} -{change.removed + change.retired:,})"
    return text


def of_history(answer: History) -> str:
    sets = ("train", "validation", "test")
    table = [["run", "time (UTC)", "rows", "new", *sets, "test set"]]
    for run in answer.runs:
        name = brief(run.name, 40) + (" (deleted)" if run.is_deleted else "")
        time = f"{run.time:%Y-%m-%d %H:%M}" if run.time else ""
        new = "fresh draw" if run.new_rows is None else f"{run.new_rows:,}"
        cells = [_set_of(run, name) for name in sets]
        table.append([name, time, f"{run.rows:,}", new, *cells, str(run.test_set or "")])
    lines, last = aligned(filled(table)), answer.runs[-1]
    missing = " is missing. Restore it, or no run can follow." if last.is_deleted else ""
    lines.append(entry("Latest", f"{answer.series}/{last.name}{missing}"))
    if last.test_set:
        same = [brief(run.name, 40) for run in answer.runs[:-1] if run.test_set == last.test_set]
        names = ", ".join(same if len(same) < 5 else [same[0], "...", same[-1]])
        text = "Test scores compare between runs with the same test set: the latest with"
        lines.append(entry("Scores", f"{text} {names or 'no other'}."))
    return "\n".join(lines)


def of_export(answer: Exported) -> str:
    rows = ", ".join(f"{count:,} {name}" for name, count in answer.rows.items())
    text = printable(f"{rows} rows written to {answer.destination}")
    if gone := ", ".join(f"{count:,} {name}" for name, count in answer.gone_rows.items()):
        return f"{text}\n{gone} rows have left the corpus, and are left out."
    return text
