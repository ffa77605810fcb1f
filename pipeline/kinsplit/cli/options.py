"""Flags made from a command's settings, and settings made from flags and a job file."""

import re
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import rich_click as click

from kinsplit import storage_options
from kinsplit.errors import SettingsError
from kinsplit.job import Job
from kinsplit.settings import Settings, flag, given

_MAX_JOB_FILE_BYTES = 2**24


def _only_value(_: click.Context, option: click.Parameter, values: Sequence[str]) -> str | None:
    """By itself, click would keep the last value and silently drop the others."""
    if len(values) > 1:
        raise click.UsageError(
            f"{option.opts[0]} takes one value, and is given {len(values)} times."
        )
    return values[0] if values else None


def options_of(model: type[Settings]) -> list[click.Parameter]:
    """One option for each setting. All arrive as text, for the model to validate."""
    options: list[click.Parameter] = []
    for name in model.names().values():
        field = model.model_fields[name]
        about, text = model.describe(name), str(field.description)
        is_repeatable = get_origin(field.annotation) is tuple
        if get_origin(field.annotation) is Literal:
            text += f" One of: {', '.join(get_args(field.annotation))}."
        if field.is_required():
            text += " Required."
        elif isinstance(field.default, timedelta) and field.default:
            text += f" Default: {field.default.seconds}s."
        elif field.default:
            text += f" Default: {field.default}."
        options.append(
            click.RichOption(
                [flag(field.alias or name)],
                is_flag=field.annotation is bool,
                multiple=field.annotation is not bool,
                callback=None if is_repeatable or field.annotation is bool else _only_value,
                default=None,
                metavar=about["metavar"] or (None if field.annotation is bool else "CHOICE"),
                help=text + " Repeatable." * is_repeatable,
                panel=about["topic"],
            )
        )
    return options


def read_job_file(path: Path) -> dict[str, Any]:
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
    # After a space a secret is taken for an argument, and an error about that would show it.
    storage_option(flags.get("storage_option", ()))
    return given(flags)


def make_job(job_file: Path | None, flags: dict[str, Any]) -> Job:
    """Flags override the file. A repeatable flag replaces the file's whole list."""
    own = flagged(flags)
    return Job(**(read_job_file(job_file) if job_file else {}) | own)


def inspected(model: type[Settings], job_file: Path | None) -> dict[str, Any]:
    """A file's settings for `audit` or `calibrate`. `run`'s file keeps its output to itself."""
    settings = read_job_file(job_file) if job_file else {}
    unused = Job.names().keys() - model.names().keys()
    if settings.keys() <= Job.names().keys():
        unused |= {"output", "result_file"}
    return {name: value for name, value in settings.items() if name not in unused}
