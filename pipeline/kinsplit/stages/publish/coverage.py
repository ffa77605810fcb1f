"""Counting the rows that each signal could tie to others, and saying so."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from kinsplit.config.job import Job
from kinsplit.core.arrays import Mask, Records
from kinsplit.results.report import Coverage, Inputs
from kinsplit.stages.members import Members


def count(
    job: Job, rows: Members, keyed: Records, start: int, sets: Mapping[str, Mask]
) -> dict[str, Coverage]:
    """Count, in each of the `sets`, the rows that have a vector, each key, or no signal at all.

    The rows are a partition's, from position `start` on, and `keyed` has their `KEYED` records.
    """
    has_vector = ~rows.bad & job.has_vectors
    has_key = np.zeros((len(job.group_by), len(rows.time)), bool)
    has_key[keyed["key"], keyed["position"] - start] = True
    # Only a known pair can have put a row with no vector and no key into a group.
    is_unchecked = ~has_vector & ~has_key.any(axis=0) & (rows.group_rows == 1)
    return {
        name: Coverage(
            rows=int(mask.sum()),
            with_vector=int(has_vector[mask].sum()),
            with_key=dict(zip(job.group_by, has_key[:, mask].sum(axis=1).tolist(), strict=True)),
            unchecked=int(is_unchecked[mask].sum()),
        )
        for name, mask in sets.items()
    }


def total(parts: Iterable[Coverage]) -> Coverage:
    """Add up counts. The total of none is all zeros."""
    sums, with_key = Counter[str](), Counter[str]()
    for part in parts:
        sums.update(part.model_dump(exclude={"with_key"}))
        with_key.update(part.with_key)
    counts = {name: sums[name] for name in ("rows", "with_vector", "unchecked")}
    return Coverage(**counts, with_key=dict(with_key))


def by_set(partitions: list[dict[str, Coverage]]) -> dict[str, Coverage]:
    """Add up the partitions' counts for each set, and drop the sets that have no rows."""
    totals = {name: total(partition[name] for partition in partitions) for name in partitions[0]}
    return {name: counts for name, counts in totals.items() if counts.rows}


def is_unchecked(job: Job, counts: Coverage) -> bool:
    """Return whether these rows have no signal by which a leak could have been found."""
    return not (job.has_vectors or job.link_names) or 0 < counts.rows == counts.unchecked


def about_row_order(inputs: Inputs) -> list[str]:
    """Return the guarantee's sentence on vectors that are paired by position, if any are."""
    if not (order := inputs.row_order):
        return []
    if not order.agreeing:
        return ["Vectors are paired with rows by position, and the pairing could not be confirmed."]
    against = f", and disagree in {len(order.disagreeing):,}" if order.disagreeing else ""
    return [
        "Vectors are paired with rows by position: in a sample of each shard, labels or keys agree "
        f"with them in {order.agreeing:,} of {order.shards:,} shards{against}."
    ]
