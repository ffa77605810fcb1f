"""The commands that use a finished split."""

from collections.abc import Callable
from typing import Any, TypeVar

import rich_click as click
from pydantic import BaseModel

import kinsplit
from kinsplit.cli import answers, options, progress, summary
from kinsplit.presenting.tables import printable
from kinsplit.requests import Reading, Request

A = TypeVar("A", bound=BaseModel)
_OUTPUT = click.argument("output", metavar="OUTPUT")


def _answer(
    function: Callable[..., A], text: Callable[[A], str], flags: dict[str, Any], *arguments: Any
) -> None:
    with progress.shown():
        answer = function(*arguments, **options.flagged(flags))
    click.echo(summary.as_json(answer) if flags["json"] else text(answer))


@click.command(params=options.options_of(Reading))
@_OUTPUT
def verify(output: str, **flags: Any) -> None:
    """Check a finished output against the checksums in its _SUCCESS. Exits 3 if it differs."""
    from kinsplit.output.verify import verify
    from kinsplit.runtime import access
    from kinsplit.using.finished import absolute

    settings = Reading(**options.flagged(flags))
    with progress.shown(), access.using(access.Session(access.of(settings))):
        success = verify(absolute("OUTPUT", output))
    click.echo(
        printable(
            f"{output} is as it was written: {len(success.files):,} files, format version "
            f"{success.format_version}, fingerprint {success.fingerprint}."
        )
    )


@click.command(params=options.options_of(Request))
@_OUTPUT
@click.argument("row_id", metavar="ID")
@click.argument("other_id", required=False, metavar="[OTHER_ID]")
def explain(output: str, row_id: str, other_id: str | None, **flags: Any) -> None:
    """Say why a row is where it is, or print the chain of pairs and keys between two rows."""
    _answer(kinsplit.explain, answers.of_explanation, flags, output, row_id, other_id)
