"""The answers about a finished split, as plain text."""

from kinsplit.answers import Explanation, Link, Placed
from kinsplit.cli.summary import entry
from kinsplit.presenting.tables import brief


def _row(own: Placed) -> str:
    label = f", labelled {brief(own.label)}" * (own.label is not None)
    group = (
        f"group {own.group} of {own.group_rows:,} rows" if own.group_rows > 1 else "tied to no row"
    )
    return f"{brief(own.id, 200)}{label}: {own.split}, {group} ({own.shard}, row {own.row})"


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
            lines.append(entry("Chain", "None: the two rows are in different groups."))
        else:
            steps, half = list(map(_link, answer.chain)), len(answer.chain) // 2
            if left_out := answer.chain_length - len(steps):
                steps.insert(half, f"{'':11}... and {left_out:,} more links ...")
            title = f"{answer.chain_length:,} links from {brief(answer.row.id, 200)}:"
            lines += [entry("Chain", title), *steps]
    return "\n".join(lines)
