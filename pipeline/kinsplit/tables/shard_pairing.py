"""Pairing metadata shards with the shards that hold their vectors, row for row."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from kinsplit.core.errors import InputError
from kinsplit.tables.formats.file_types import stem
from kinsplit.tables.listing import ListedFile


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", stem(name))))


_PAIRINGS: list[Callable[[str], Hashable]] = [stem, _numbers, lambda name: _numbers(name)[-1:]]


def pair(metadata: Sequence[ListedFile], embeddings: Sequence[ListedFile]) -> list[ListedFile]:
    """Return the embedding shard of each metadata shard, or raise `InputError`.

    Shards are paired by name, or else by the numbers in their names, and never by their order.
    """
    if len(metadata) == len(embeddings) == 1:  # noqa: SIM102
        if not (_numbers(metadata[0].name) and _numbers(embeddings[0].name)):
            return list(embeddings)
    attempts = []
    for key in _PAIRINGS:
        left, right = (Counter(key(s.name) for s in side) for side in (metadata, embeddings))
        paired = {value for value in left if left[value] == right[value] == 1}
        alone = [s.file.url for s in (*metadata, *embeddings) if key(s.name) not in paired]
        if not alone:
            partners = {key(shard.name): shard for shard in embeddings}
            return [partners[key(shard.name)] for shard in metadata]
        attempts.append(alone)
    alone = min(attempts, key=len)
    more = f" and {len(alone) - 4:,} more" if len(alone) > 4 else ""
    raise InputError(
        f"No single partner for {', '.join(alone[:4])}{more}. Each metadata shard needs one "
        "embedding shard with the same name or number. Add what is missing, or narrow "
        "--metadata and --embeddings with a glob."
    )
