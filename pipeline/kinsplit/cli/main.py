"""The `kinsplit` command. Results go to standard output, and everything else to standard error."""

import gc
import logging
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import rich_click as click

import kinsplit
from kinsplit.cli import interrupts, jobs, options, progress, uses
from kinsplit.errors import InterruptError, KinsplitError, SettingsError
from kinsplit.events import tell
from kinsplit.job import Job
from kinsplit.outcome import Outcome
from kinsplit.presenting.tables import printable
from kinsplit.storage_options import scrubbed


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kinsplit.__version__, prog_name="kinsplit")
def cli() -> None:
    """Split an image corpus into train, validation and test sets that do not leak."""


for command in (jobs.run, jobs.audit, jobs.calibrate, uses.explain, uses.verify):
    cli.add_command(command)
for command in (uses.size, uses.score, uses.stats, uses.export, uses.history):
    cli.add_command(command)


@cli.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False))
def demo(folder: Path) -> None:
    """Write a small corpus into FOLDER, split it, and count the leaks by brute force."""
    from kinsplit.cli.demo import show_demo

    click.echo(show_demo(folder))


def _fail(error: BaseException, begun: list[Job]) -> int:
    """Tell of a failure in the form that was asked for, even if the settings are what failed."""
    usage = None
    if isinstance(error, click.ClickException):
        usage = error
        if "extra argument" in error.message and "--storage-option" in sys.argv:
            # It may be a secret, after a space in place of the =.
            usage = click.UsageError("There is an extra argument. Options take KEY=VALUE.")
        error = SettingsError(scrubbed(usage.format_message()))
    given = vars(begun[0]) if begun else {}
    if not begun and sys.argv[1:2] in (["run"], ["audit"], ["calibrate"]):
        given = options.salvage(cli.commands[sys.argv[1]], sys.argv[2:])
    outcome = Outcome(output=scrubbed(given.get("output", "")) or None)
    outcome.fail(error)
    if not begun:
        with suppress(SettingsError):
            outcome.write(given.get("result_file"))

    is_bug = not isinstance(error, KinsplitError | InterruptError)
    message = scrubbed("".join(traceback.format_exception(error))) if is_bug else str(error)
    if given.get("log_format") == "json":
        progress.log_json()
        tell(outcome.status, message, logging.ERROR, exit_code=outcome.exit_code)
    elif usage:
        usage.show()
    else:
        click.echo("Error: " * isinstance(error, KinsplitError) + printable(message), err=True)
    return outcome.exit_code or 1


def main() -> None:
    begun: list[Job] = []
    try:
        interrupts.raise_on_signals()
        code = cli.main(prog_name="kinsplit", standalone_mode=False, obj=begun)
    except (Exception, InterruptError) as error:
        code = _fail(error, begun)
    # Collecting all that Dask and numba loaded would delay the exit by a third of a second.
    gc.freeze()
    sys.exit(code)
