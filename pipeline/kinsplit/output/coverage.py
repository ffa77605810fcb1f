"""Counting the rows that each signal could tie to others, and saying so."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from kinsplit.arrays import Mask, Records
from kinsplit.groups.members import Members
from kinsplit.job import Job
from kinsplit.report import Coverage, Inputs


def count(
    job: Job, rows: Members, keyed: Records, start: int, sets: Mapping[str, Mask]
) -> dict[str, Coverage]:
    """For a block that begins at position `start`, with its `KEYED` records."""
    has_vector, has_key = (
        ~rows.bad & job.has_vectors,
        np.zeros((len(job.group_by), len(rows.tag)), bool),
    )
    has_key[keyed["key"], keyed["position"] - start] = True
    # Only a known pair can have put a row without the others into a group.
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
    sums, with_key = Counter[str](), Counter[str]()
    for part in parts:
        sums.update(part.model_dump(exclude={"with_key"}))
        with_key.update(part.with_key)
    counts = {name: sums[name] for name in ("rows", "with_vector", "unchecked")}
    return Coverage(**counts, with_key=dict(with_key))


def by_set(blocks: list[dict[str, Coverage]]) -> dict[str, Coverage]:
    """Without the sets that have no rows."""
    totals = {name: total(block[name] for block in blocks) for name in blocks[0]}
    return {name: counts for name, counts in totals.items() if counts.rows}


def is_unchecked(job: Job, counts: Coverage) -> bool:
    """Whether no leak of these rows could have shown."""
    return not (job.has_vectors or job.link_names) or 0 < counts.rows == counts.unchecked


def about_row_order(inputs: Inputs) -> list[str]:
    """What is known of vectors that are paired with rows by position."""
    if not (order := inputs.row_order):
        return []
    if not order.agreeing:
        return ["Vectors are paired with rows by position, and the pairing could not be confirmed."]
    against = f", and disagree in {len(order.disagreeing):,}" if order.disagreeing else ""
    return [
        "Vectors are paired with rows by position: in a sample of each shard, labels or keys agree "
        f"with them in {order.agreeing:,} of {order.shards:,} shards{against}."
    ]
