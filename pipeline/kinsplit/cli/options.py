"""Flags made from a command's settings, and settings made from flags and a job file."""

import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, get_origin

import rich_click as click

from kinsplit.config import storage_options
from kinsplit.config.documentation import help_text
from kinsplit.config.job import Job
from kinsplit.config.settings import Settings, flag, given
from kinsplit.core.errors import SettingsError

_MAX_JOB_FILE_BYTES = 2**24


def _only_value(_: click.Context, option: click.Parameter, values: Sequence[str]) -> str | None:
    """By itself, click would keep the last value and silently drop the others."""
    if len(values) > 1:
        raise click.UsageError(f"{option.opts[0]} takes one value, but has {len(values)}.")
    return values[0] if values else None


def options_of(model: type[Settings]) -> list[click.Parameter]:
    """One option for each setting. All arrive as text, for the model to validate."""
    options: list[click.Parameter] = []
    for name in model.names().values():
        field, about = model.model_fields[name], model.describe(name)
        is_flag, is_repeatable = field.annotation is bool, get_origin(field.annotation) is tuple
        option = click.RichOption(
            [flag(field.alias or name)],
            is_flag=is_flag,
            multiple=not is_flag,
            callback=None if is_repeatable or is_flag else _only_value,
            default=None,
            metavar=about["metavar"] or (None if is_flag else "CHOICE"),
            help=help_text(field) + (" Repeatable." if is_repeatable else ""),
            panel=about["topic"],
        )
        options.append(option)
    return options


def read_job_file(path: Path) -> dict[str, Any]:
    """Return the settings in a TOML file. Raises `SettingsError` if it cannot be read."""
    try:
        if path.stat().st_size > _MAX_JOB_FILE_BYTES:
            raise SettingsError(f"{path} is too large for a job file. Name data with --metadata.")
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise SettingsError(f"Cannot read the job file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SettingsError(f"The job file {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Quoting the line shows what an editor hides, such as a no-break space.
        place = re.search(r"at line (\d+)", str(error))
        line = ": " + ascii(text.split("\n")[int(place[1]) - 1][:200]) if place else "."
        if "storage" in text:
            line = re.sub(r"\w", "*", line)
        raise SettingsError(f"The job file {path} is not valid TOML: {error}{line}") from None


def storage_option(options: Sequence[str]) -> tuple[str, ...]:
    """Return `--storage-option` values in canonical form. Raises `SettingsError` for a bad one."""
    try:
        return storage_options.normalised(options)
    except ValueError as error:
        raise SettingsError(f"--storage-option: {error}.") from None


def salvage(command: click.Command, arguments: list[str]) -> dict[str, str]:
    """The text settings that can be read from a command line which may be faulty."""
    context = command.make_context(
        command.name, arguments, resilient_parsing=True, ignore_unknown_options=True
    )
    settings = {}
    with suppress(SettingsError):
        settings = read_job_file(path) if (path := context.params.get("job_file")) else {}
    both = (*settings.items(), *context.params.items())
    return {name: value for name, value in both if isinstance(value, str)}


def flagged(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were given. Raises `SettingsError` for a bad storage option."""
    # After a space a secret is taken for an argument, and an error about that would show it.
    storage_option(flags.get("storage_option", ()))
    return given(flags)


def make_job(job_file: Path | None, flags: dict[str, Any]) -> Job:
    """Make a job from a file and flags. A flag replaces the file's value, even a whole list."""
    overrides = flagged(flags)
    return Job(**(read_job_file(job_file) if job_file else {}) | overrides)


def inspected(model: type[Settings], job_file: Path | None) -> dict[str, Any]:
    """Return a job file's settings for `audit` or `calibrate`.

    A file that was written for `run` gives neither its `output` nor its `result_file`.
    """
    settings = read_job_file(job_file) if job_file else {}
    unused = Job.names().keys() - model.names().keys()
    if settings.keys() <= Job.names().keys():
        unused |= {"output", "result_file"}
    return {name: value for name, value in settings.items() if name not in unused}
