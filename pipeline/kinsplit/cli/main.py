"""The `kinsplit` command. Results go to standard output, and everything else to standard error."""

import gc
import logging
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import rich_click as click

import kinsplit
from kinsplit.cli import interrupts, job_commands, options, progress, split_commands
from kinsplit.config.job import Job
from kinsplit.config.storage_options import scrubbed
from kinsplit.core.errors import InterruptError, KinsplitError, SettingsError
from kinsplit.core.logs import log_event
from kinsplit.pipelines.result_file import Outcome
from kinsplit.reporting.text_tables import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kinsplit.__version__, prog_name="kinsplit")
def cli() -> None:
    """Split an image corpus into train, validation and test sets that do not leak."""


for module in (job_commands, split_commands):
    for command in module.COMMANDS:
        cli.add_command(command)


@cli.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False))
def demo(folder: Path) -> None:
    """Write a small corpus into FOLDER, split it, and count the leaks by brute force."""
    from kinsplit.cli.demo import show_demo

    click.echo(show_demo(folder))


def _fail(error: BaseException, begun: list[Job]) -> int:
    """Report a failure in the requested format, even of bad settings. Return the exit code."""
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
        log_event(outcome.status, message, logging.ERROR, exit_code=outcome.exit_code)
    elif usage:
        usage.show()
    else:
        prefix = "Error: " if isinstance(error, KinsplitError) else ""
        click.echo(prefix + printable(message), err=True)
    return outcome.exit_code or 1


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its code."""
    begun: list[Job] = []
    # By default, the collector would go through all that Dask and numba load several times.
    gc.set_threshold(50_000)
    try:
        interrupts.raise_on_signals()
        code = cli.main(prog_name="kinsplit", standalone_mode=False, obj=begun)
    except (Exception, InterruptError) as error:
        code = _fail(error, begun)
    # Collecting all that Dask and numba loaded would delay the exit by a third of a second.
    gc.freeze()
    sys.exit(code)
