"""Short, stable names for what a result depends on."""

import hashlib

from pydantic_core import to_json


def digest(*values: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of the values, written as JSON."""
    return hashlib.sha256(to_json(values)).hexdigest()[:32]
