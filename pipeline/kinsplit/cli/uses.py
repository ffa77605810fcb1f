"""The commands that use a finished split, and `size`."""

from collections.abc import Callable
from typing import Any, TypeVar

import rich_click as click
from pydantic import BaseModel

import kinsplit
from kinsplit.cli import answers, options, progress, summary
from kinsplit.presenting.tables import printable
from kinsplit.requests import Explaining, Exporting, Fitting, Listing, Reading, Scoring, Sizing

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
    from kinsplit.series import log
    from kinsplit.series.history import check as check_log
    from kinsplit.using.finished import absolute

    settings = Reading(**options.flagged(flags))
    with progress.shown(), access.using(access.Session(access.of(settings))):
        url = absolute("OUTPUT", output)
        success = verify(current := log.resolved(url))
        if current != url:
            check_log(url, success.fingerprint)
            output = current
    click.echo(
        printable(
            f"{output} is as it was written: {len(success.files):,} files, format version "
            f"{success.format_version}, fingerprint {success.fingerprint}."
        )
    )


@click.command(params=options.options_of(Listing))
@click.argument("root", metavar="ROOT")
def history(root: str, **flags: Any) -> None:
    """List the runs of a series, what each changed, and whose scores compare."""
    _answer(kinsplit.history, answers.of_history, flags, root)


@click.command(params=options.options_of(Explaining))
@_OUTPUT
@click.argument("row_id", metavar="ID")
@click.argument("other_id", required=False, metavar="[OTHER_ID]")
def explain(output: str, row_id: str, other_id: str | None, **flags: Any) -> None:
    """Say why a row is where it is, or print the chain of pairs and keys between two rows."""
    _answer(kinsplit.explain, answers.of_explanation, flags, output, row_id, other_id)


@click.command(params=options.options_of(Sizing))
def size(**flags: Any) -> None:
    """Give the rows that a half-width needs, or the half-width that --test-size gives."""
    _answer(kinsplit.size, answers.of_size, flags)


@click.command(params=options.options_of(Scoring))
@_OUTPUT
def score(output: str, **flags: Any) -> None:
    """Score predictions, with an interval that treats groups as the independent units.

    Every scoring is recorded. Once the test set's budget is spent, other predictions exit 2.
    """
    Scoring(**options.flagged(flags))
    _answer(kinsplit.score, answers.of_score, flags, output)


@click.command(params=options.options_of(Fitting))
@_OUTPUT
def stats(output: str, **flags: Any) -> None:
    """Fit means, deviations, medians, class weights and a whitening basis on train rows alone."""
    _answer(kinsplit.stats, answers.of_statistics, flags, output)


@click.command(params=options.options_of(Exporting))
@_OUTPUT
@click.argument("destination", metavar="DESTINATION")
def export(output: str, destination: str, **flags: Any) -> None:
    """Write a split for a spreadsheet, Hugging Face, DataComp or WebDataset."""
    _answer(kinsplit.export, answers.of_export, flags, output, destination)
