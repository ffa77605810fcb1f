"""Weights that give each split the corpus's class shares again, after `--min-per-class`."""

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import Array, Records, find, numbered, records
from kinsplit.core.schema import EXCLUDED, SPLITS
from kinsplit.stages.members import Members, PlacedSource

#: A class's labelled rows in each split.
CLASS = np.dtype([("hash", np.uint64), ("rows", np.int64, len(SPLITS))])


def count(source: PlacedSource, column: int) -> Records:
    """Return a `CLASS` record for each class that a partition has in this class column."""
    rows = source.load()
    split = source.placement()["split"][rows.labelled]
    in_split = np.eye(len(SPLITS), dtype=np.int64)[split]
    return combine([records(CLASS, hash=rows.classes[rows.labelled, column], rows=in_split)])


def combine(parts: list[Records]) -> Records:
    """Add up `CLASS` records, to one for each class."""
    classes = np.concatenate(parts)
    hashes, index = numbered(classes["hash"].copy())
    sums = [np.bincount(index, rows, len(hashes)) for rows in classes["rows"].T]
    return records(CLASS, hash=hashes, rows=np.transpose(sums))


def of_rows(rows: Members, split: Array, column: int, classes: Records) -> pa.Array:
    """Return each row's weight, given its split and the whole corpus's `CLASS` records.

    The weights average 1 in each split. A train-only row has 1, and an excluded or otherwise
    unlabelled row has null.
    """
    counts = classes["rows"]
    # A class that a split lacks has no share to restore there.
    wanted = counts.sum(axis=1, keepdims=True) * (counts > 0)
    scale = counts.sum(axis=0) / np.maximum(wanted.sum(axis=0), 1)
    weights = wanted * scale / np.maximum(counts, 1)
    index = find(classes["hash"], rows.classes[:, column])[0]
    of_row = np.where(rows.train_only, 1, weights[index, split])
    return pa.array(of_row, mask=(split == EXCLUDED) | ~(rows.labelled | rows.train_only))
