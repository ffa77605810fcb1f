"""Pairing metadata shards with the shards that hold their vectors, row for row."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from kinsplit.errors import InputError
from kinsplit.reading.formats import stem
from kinsplit.reading.listing import Listed


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]+", stem(name))))


_PAIRINGS: tuple[Callable[[str], Hashable], ...] = (
    stem,
    _numbers,
    lambda name: _numbers(name)[-1:],
)


def pair(metadata: Sequence[Listed], embeddings: Sequence[Listed]) -> list[Listed]:
    """The embedding shard of each metadata shard: by name, else by number, never by order."""
    if len(metadata) == len(embeddings) == 1:  # noqa: SIM102
        if not (_numbers(metadata[0].name) and _numbers(embeddings[0].name)):
            return list(embeddings)
    attempts = []
    for key in _PAIRINGS:
        left, right = (Counter(key(s.name) for s in side) for side in (metadata, embeddings))
        alone = [
            shard.file.url
            for shard in (*metadata, *embeddings)
            if (left[key(shard.name)], right[key(shard.name)]) != (1, 1)
        ]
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
