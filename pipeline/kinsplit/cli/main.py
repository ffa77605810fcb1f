"""The `kinsplit` command. Results go to standard output, and everything else to standard error."""

import gc
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import rich_click as click

import kinsplit
from kinsplit.cli import options, progress
from kinsplit.cli.summary import printable, summary
from kinsplit.errors import KinsplitError
from kinsplit.runtime.processes import workers_preloaded

_INTERRUPTED = 130


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(kinsplit.__version__, prog_name="kinsplit")
def cli() -> None:
    """Split an image corpus into train, validation and test sets that do not leak."""


@cli.command(params=options.job_options())
@click.argument("job_file", required=False, type=click.Path(path_type=Path), metavar="[JOB.toml]")
def run(job_file: Path | None, **flags: Any) -> None:
    """Split a corpus, and prove that no held-out row leaks.

    Every flag is also a key of the job file, with _ for -. Flags override the file.

    Exit codes: 0 done, 1 a bug, 2 bad settings, 3 bad or unsplittable input, 5 the output belongs
    to another job, 75 worth a retry.
    """
    job = options.make_job(job_file, flags)
    is_local = not (job.scheduler or job.dry_run)
    preloaded = workers_preloaded(["kinsplit.cli.preload"]) if is_local else nullcontext()
    with preloaded, progress.shown():
        report = kinsplit.run(job)
    click.echo(
        report.model_dump_json(indent=2, ensure_ascii=True) if job.as_json else summary(report)
    )


@cli.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False))
def demo(folder: Path) -> None:
    """Write a small corpus into FOLDER, split it, and count the leaks by brute force."""
    from kinsplit.cli.demo import show_demo

    click.echo(show_demo(folder))


def main() -> None:
    try:
        code = cli.main(prog_name="kinsplit", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except KinsplitError as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        code = error.exit_code
    except click.Abort:
        click.echo("Interrupted. Run the same command again to resume.", err=True)
        code = _INTERRUPTED
    # Collecting all that Dask and numba loaded would delay the exit by a third of a second.
    gc.freeze()
    sys.exit(code)
