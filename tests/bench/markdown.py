"""Printing results as Markdown tables."""


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*names):
    print()
    row(*names)
    row(*["---"] * len(names))
