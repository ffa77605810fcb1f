"""What the rows stage keeps of each block."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Array, Records
from kinsplit.reading import classes
from kinsplit.reading.times import UNDATED
from kinsplit.runtime import scratch
from kinsplit.runtime.exchange import Parcel


def row_dtype(class_columns: int) -> np.dtype[Any]:
    """A row's tag and time, and the hash of its class in each class column without lists.

    A filtered or train-only row is never labelled, so it counts towards no size or share.
    `fixed` is the split whose condition it passes, or 0.
    """
    flags = [(name, bool) for name in ("labelled", "filtered", "train_only")]
    hashes = ("classes", np.uint64, (class_columns,))
    return np.dtype([("tag", np.int64), ("time", np.int64), hashes, *flags, ("fixed", np.int8)])


class RowFiles(NamedTuple):
    prefix: str
    class_columns: int
    #: `KEYED` records, and those of each `Alias`.
    keys: list[Parcel]
    aliases: list[Parcel]
    #: For each key, the rows that have a value.
    keyed_rows: list[int]
    #: (row of the block, tag) where a clash was settled.
    moved_tags: list[tuple[int, int]]
    #: By class column: the `LISTED` records of one with lists, and the bins of one with numbers.
    lists: dict[int, list[Parcel]]
    edges: dict[int, list[float]]
    #: The ascending times at which spans begin and end whose rows count as undated.
    undated_edges: Sequence[int] = ()

    def load(self) -> Records:
        """A column of numbers holds their float64 bits until it has its `edges`."""
        rows = scratch.read_array(f"{self.prefix}.rows", row_dtype(self.class_columns))
        rows = rows.copy() if self.moved_tags or self.edges or self.undated_edges else rows
        if self.undated_edges:
            is_within = np.searchsorted(self.undated_edges, rows["time"], "right") % 2 == 1
            rows["time"][is_within] = UNDATED
        if self.moved_tags:
            index, tag = zip(*self.moved_tags, strict=True)
            rows["tag"][list(index)] = tag
        for n, edges in self.edges.items():
            own = rows["classes"][:, n]
            own[:] = classes.bin_hashes(own.view(np.float64), edges, n)
        return rows

    def load_hashes(self) -> Array:
        """The hash of each id, as (rows, 2)."""
        return scratch.read_array(f"{self.prefix}.hashes", np.dtype(np.uint64)).reshape(-1, 2)

    def load_values(self) -> pa.Table:
        """`id`, `label` if there is one, and the spellings of each class column as `class_N`."""
        table = scratch.read_table(f"{self.prefix}.values")
        for n, edges in self.edges.items():
            names = classes.bin_names(table[name := f"class_{n}"].to_numpy(), edges)
            table = table.drop_columns(name).append_column(name, names)
        return table
