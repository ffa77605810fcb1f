"""Flags made from `Job`'s fields, and a `Job` made from flags and a job file."""

import re
import tomllib
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import rich_click as click

from kinsplit.errors import SettingsError
from kinsplit.job import Job, describe, flag

_MAX_JOB_FILE_BYTES = 2**24


def job_options() -> list[click.Parameter]:
    """One option for each setting. All arrive as text, so that `Job` alone validates them."""
    options: list[click.Parameter] = []
    for name, field in Job.model_fields.items():
        about, text = describe(name), str(field.description)
        is_repeatable = get_origin(field.annotation) is tuple
        if get_origin(field.annotation) is Literal:
            text += f" One of: {', '.join(get_args(field.annotation))}."
        if field.is_required():
            text += " Required."
        elif field.default:
            text += f" Default: {field.default}."
        options.append(
            click.RichOption(
                [flag(field.alias or name)],
                is_flag=field.annotation is bool,
                multiple=is_repeatable,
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
        raise SettingsError(f"The job file {path} is not valid TOML: {error}{line}") from None


def make_job(job_file: Path | None, flags: dict[str, Any]) -> Job:
    """Flags override the file. A repeatable flag replaces the file's whole list."""
    settings = read_job_file(job_file) if job_file else {}
    given = {name: value for name, value in flags.items() if value not in (None, (), False)}
    return Job(**settings | given)
