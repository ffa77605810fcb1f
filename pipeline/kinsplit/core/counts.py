"""Adding up the counts that tasks return."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

Key = TypeVar("Key")


def added_counts(parts: Iterable[Mapping[Key, int]]) -> Counter[Key]:
    """Unlike a sum of counters, it keeps the keys whose count is zero."""
    total = Counter[Key]()
    for part in parts:
        total.update(part)
    return total
