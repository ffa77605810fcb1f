"""The encode stage: every row's code, for exact comparisons without a search."""

from collections.abc import Sequence

import numpy as np

from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.search.fit import Fit


def encode(
    stage: Stage, fit: Fit, blocks: Sequence[Vectors]
) -> list[tuple[list[Parcel], list[Parcel]]]:
    """For each block, its codes and its bad rows, as in `stage.Encoded`."""
    return stage.map("encode", _encode, [(own, fit) for own in blocks])


def _encode(task: Task, vectors: Vectors, fit: Fit) -> tuple[list[Parcel], list[Parcel]]:
    kept, bad_rows = [], []
    for start, stored in vectors.chunks(
        task.budget.task_bytes // np.dtype([vectors.field]).itemsize
    ):
        codes, usable = fit.coder().encode(stored)
        kept += exchange.put(task.url(start), codes.view([fit.field])[:, 0])
        bad_rows.append(start + np.flatnonzero(~usable))
    return kept, exchange.put(task.url("bad"), np.concatenate(bad_rows))
