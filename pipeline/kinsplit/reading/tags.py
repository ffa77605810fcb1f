"""Tags: a 63-bit number for each row, unique in the corpus, from the hash of its id."""

import numpy as np

from kinsplit.arrays import Array, Ints, Records, run_flags

#: Tags that clash are moved apart in these low bits, so the others may choose a bucket.
_LOW_BITS = 20


def tags_of(hashes: Array) -> Ints:
    """The tag that each 128-bit hash has unless it clashes."""
    return (hashes[:, 0] >> np.uint64(1)).astype(np.int64)


def bucket_of(hashes: Array, buckets: int) -> Ints:
    return (tags_of(hashes) >> _LOW_BITS) % buckets


def settle(ids: Records) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    """For one bucket's `hash` and `position` records: positions that repeat an id, and new tags.

    Billions of rows make a few different ids share a tag. The least hash keeps it, and each of the
    others gets the next free one, as (position, tag).
    """
    tags = tags_of(ids["hash"])
    taken = np.sort(tags)
    clashing = ids[np.isin(tags, taken[~run_flags(taken)])]
    hashes = clashing["hash"]
    clashing = clashing[np.lexsort((clashing["position"], hashes[:, 1], hashes[:, 0]))]
    hashes, positions = clashing["hash"], clashing["position"]
    repeats = np.flatnonzero(~run_flags(hashes[:, 0], hashes[:, 1]))
    if len(repeats):
        return [(int(positions[n - 1]), int(positions[n])) for n in repeats[:1]], []
    moved: dict[int, int] = {}
    tags = tags_of(hashes)
    for n in np.flatnonzero(~run_flags(tags)):
        tag, low = int(tags[n]), 2**_LOW_BITS - 1
        while tag in moved or tag in taken:
            tag = tag & ~low | (tag + 1) & low
        moved[tag] = int(positions[n])
    return [], [(position, tag) for tag, position in moved.items()]
