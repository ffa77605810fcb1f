"""The encode stage: every row's code, for exact comparisons without a search."""

from collections.abc import Sequence

import numpy as np

from kinsplit.engine import Executor, Task, stage
from kinsplit.stages.neighbors.fit import Fit
from kinsplit.stages.neighbors.search import CodeFiles
from kinsplit.tables.vectors import Vectors


@stage("encode")
def encode_vectors(executor: Executor, fit: Fit, vectors: Sequence[Vectors]) -> list[CodeFiles]:
    """Encode every row. The results have codes and bad rows, but no identities or cells."""
    return executor.each("encode", _encode, vectors, fit)


def _encode(task: Task, vectors: Vectors, fit: Fit) -> CodeFiles:
    ranges, bad_rows = [], []
    for start, stored in vectors.chunks(task.budget.records(np.dtype([vectors.field]))):
        codes, usable = fit.quantizer().encode(stored)
        ranges += fit.put_codes(task, codes)
        bad_rows.append(start + np.flatnonzero(~usable))
    return CodeFiles(ranges, task.put(np.concatenate(bad_rows)), [], [])
