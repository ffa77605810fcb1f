"""Options for the stores, as people type them, and keeping their secrets out of messages."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

_NAME = re.compile(r"\s*([A-Za-z_][\w-]*(\.[A-Za-z_][\w-]*)*)\s*=(.*)", re.DOTALL)
_TYPED = re.compile(r'true|false|null|-?\d{1,9}(\.\d+)?|[{\["].*', re.DOTALL)
#: These are text even if they are all digits.
_ALWAYS_TEXT = re.compile(r"key|secret|token|passw|name|profile|_id$|project")
#: The values of all other options count as secrets.
_PUBLIC = re.compile(r"(endpoint_url|region_name|account_name|profile|project|mode|style)$")
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|FSSPEC|GCSFS)_.*(KEY|SECRET|TOKEN|STRING|PASSWORD)")
_IN_URL = re.compile(
    r"(?<=://)[^/@:\s]*:(?!\d+/)[^@\s]*(?=@)"
    r"|(?<=[?&])([\w-]*(signature|token|credential|key)|sig)=[^&\s]+",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 5
#: URLs are logged, and stored with the output.
SECRET_IN_URL = "the URL holds a password or a signature. Pass credentials with --storage-option"


def _value(name: str, text: str) -> Any:
    canonical = text.lower() if text.lower() in ("true", "false") else text
    if _TYPED.fullmatch(canonical) and not (text[-1].isdigit() and _ALWAYS_TEXT.search(name)):
        with suppress(ValueError):
            return json.loads(canonical)
    return text


def _leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, child in value.items():
        yield from _leaves(child, f"{name}.{key}" if name else str(key))


def _pairs(texts: Iterable[object]) -> Iterator[tuple[str, Any]]:
    for text in texts:
        if not (match := _NAME.fullmatch(str(text))):
            raise ValueError("give KEY=VALUE, such as endpoint_url=https://s3.example.org")
        if not match[3].strip():
            raise ValueError(f"{match[1]} has no value. Put it right after the =")
        yield match[1], _value(match[1], match[3].strip())


def normalised(given: Any) -> tuple[str, ...]:
    """Return `KEY=JSON` for each option of a mapping, or of `KEY=VALUE` texts.

    Raises `ValueError` for a bad one, without showing its value.
    """
    if not isinstance(given, Mapping):
        given = dict(_pairs(given if isinstance(given, list | tuple) else [given]))
    try:
        texts = [f"{name}={json.dumps(value)}" for name, value in _leaves(given)]
    except TypeError:
        raise ValueError("give text, numbers, true or false, not objects") from None
    nested(texts)
    return tuple(texts)


def nested(options: Iterable[str]) -> dict[str, Any]:
    """The options as arguments, where `a.b=1` is `{"a": {"b": 1}}`."""
    result: dict[str, Any] = {}
    for name, value in _pairs(options):
        *parents, last = name.split(".")
        table = result
        for parent in parents:
            table = table.setdefault(parent, {})
            if not isinstance(table, dict):
                raise ValueError(f"{parent} is given both as a value and as a table")
        table[last] = value
    return result


def has_secret(url: str) -> bool:
    """Whether a URL holds a password, a signature or a token."""
    return "://" in url and bool(_IN_URL.search(url))


def scrubbed(text: str, options: Mapping[str, Any] | None = None) -> str:
    """The text without the secrets of the options, of the environment and of any URL in it."""
    secrets = [value for name, value in _leaves(options or {}) if not _PUBLIC.search(name)]
    secrets += [value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name)]
    texts = [value.strip() for value in secrets if isinstance(value, str)]
    # An error may quote one part of a connection string.
    texts += [part for secret in texts for part in re.findall(r"(?:Key|sig)=([^;&]+)", secret)]
    for secret in sorted(texts, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _IN_URL.sub("***", text)
