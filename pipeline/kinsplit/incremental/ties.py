"""A digest of all that ties each row to others: its vector, its keys' values, its known pairs.

An old group whose rows all have the digests that they had is still connected.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Records, scramble
from kinsplit.groups import lookup
from kinsplit.groups.known import END
from kinsplit.kernel.signatures import IDENTITY, identities
from kinsplit.reading.keys import KEYED
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.shards import Block
from kinsplit.reading.vectors import SPAN_BYTES, Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task


class Tied(NamedTuple):
    """A block's rows, and what ties them."""

    block: Block
    files: RowFiles
    keys: Sequence[str]
    #: `END` records of its rows, and each vector's `IDENTITY`. Both are empty without vectors.
    known: list[Parcel]
    vectors: list[Parcel]

    @property
    def in_all_forms(self) -> RowFiles:
        """With its keys' values in each way that an earlier run may have stored them."""
        return self.files._replace(keys=self.files.keys + self.files.aliases)

    def identities(self, task: Task) -> Records:
        """The digests cover keys and known pairs too. Without vectors, nothing is worth reusing."""
        if not self.vectors:
            return np.zeros(self.block.stop - self.block.start, IDENTITY)
        result, keyed = exchange.load(self.vectors, IDENTITY), exchange.load(self.files.keys, KEYED)
        digests, values = result["digest"], lookup.Naming(self.keys).of(keyed)[:, 0]
        np.add.at(digests, keyed["position"] - self.block.start, scramble(values, 0))
        for ends in exchange.stream(task, self.known, END):
            np.add.at(digests, ends["position"] - self.block.start, scramble(ends["partner"], 0))
        return result


def digest_vectors(stage: Stage, blocks: Sequence[Vectors]) -> list[list[Parcel]]:
    return stage.map("read", _digest, [(own,) for own in blocks])


def _digest(task: Task, vectors: Vectors) -> list[Parcel]:
    rows = min(SPAN_BYTES, task.budget.task_bytes) // np.dtype([vectors.field]).itemsize
    own = [identities(stored) for _, stored in vectors.chunks(rows)]
    return exchange.put(task.url("digests"), np.concatenate(own))


def known_by_block(
    stage: Stage, ends: Sequence[Parcel], blocks: Sequence[Block]
) -> list[list[Parcel]]:
    """The `END` records of each block's rows."""
    to = Exchange(END, len(blocks), stage.budget.fan_out)
    batches = exchange.batches(ends, stage.budget.task_bytes // (2 * END.itemsize))
    sent = stage.map("sort", _send, [(own, blocks[0].stop, to) for own in batches])
    delivered = to.deliver(stage, "ends", flatten(sent))
    return stage.map("keep", _keep, ((own,) for own in delivered))


def _send(task: Task, parcels: Sequence[Parcel], block_rows: int, to: Exchange) -> list[Spill]:
    ends = exchange.load(parcels, END)
    ends["bucket"] = ends["position"] // block_rows
    return to.send(task.url("ends"), ends)


def _keep(task: Task, parcels: Sequence[Parcel]) -> list[Parcel]:
    """Exchanged files go when the stage ends."""
    parts = enumerate(exchange.stream(task, parcels, END))
    return flatten(exchange.put(task.url(n), own) for n, own in parts)
