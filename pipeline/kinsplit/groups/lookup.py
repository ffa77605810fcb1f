"""Which rows have a value of a key that some list has too: a reference, or what has trained."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Array, Records, find_hashes, first_equal, records
from kinsplit.names import folded
from kinsplit.reading.columns import key_parts
from kinsplit.reading.keys import KEYED
from kinsplit.reading.row_files import RowFiles
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import BUCKET, Delivered, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Budget, Stage, Task

#: The hash of a key's name and value. `number` is the block that asks, or a row of the list.
VALUE = np.dtype([("hash", np.uint64, 2), ("number", np.int64), BUCKET], align=True)
#: A row with a value of key number `key`, and the first row of the list that has it too.
FOUND = np.dtype([("position", np.int64), ("key", np.int64), ("theirs", np.int64)])


def key_name(key: str) -> str:
    """A key in one spelling, whatever its letter case and the order of its parts."""
    return "+".join(sorted(map(folded, key_parts(key))))


class Naming(NamedTuple):
    """Hashes of values that set one key's apart from another's, in any job."""

    keys: Sequence[str]

    def of(self, keyed: Records) -> Array:
        digests = (hashlib.sha256(key_name(key).encode()).digest()[:16] for key in self.keys)
        salts = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)
        result: Array = keyed["hash"] ^ salts[keyed["key"]]
        return result


def plan(budget: Budget, blocks: Sequence[RowFiles], listed_values: int) -> Exchange:
    values = listed_values + sum(exchange.count(files.keys) for files in blocks)
    return Exchange(VALUE, budget.parts(values * VALUE.itemsize), budget.fan_out)


def distinct(values: Records) -> Records:
    return values.compress(first_equal(*values["hash"].T) == np.arange(len(values)))


def send(to: Exchange, url: str, hashes: Array, number: Array | int) -> list[Spill]:
    """Each value goes out once, so one that most rows have swamps no bucket."""
    values = records(VALUE, hash=hashes, number=number, bucket=hashes[:, 0] % to.buckets)
    return to.send(url, distinct(values))


def look_up(
    stage: Stage,
    blocks: Sequence[RowFiles],
    naming: Naming,
    to: Exchange,
    listed: Sequence[Spill],
) -> Delivered:
    """For each block, the parcels for `found`."""
    theirs = to.deliver(stage, "listed", listed)
    asked = stage.map("ask-values", _ask, [(n, own, naming, to) for n, own in enumerate(blocks)])
    ours = to.deliver(stage, "asked", flatten(asked))
    by_block = Exchange(VALUE, len(blocks), stage.budget.fan_out)
    meetings = ((*own, by_block) for own in zip(theirs, ours, strict=True) if all(own))
    return by_block.deliver(stage, "known", flatten(stage.map("meet-values", _meet, meetings)))


def found(files: RowFiles, naming: Naming, parcels: Sequence[Parcel]) -> Records:
    """A block's `FOUND` records, one for each value of a row."""
    keyed, known = exchange.load(files.keys, KEYED), exchange.load(parcels, VALUE)
    index, is_known = find_hashes(known["hash"], naming.of(keyed))
    keyed, theirs = keyed.compress(is_known), known["number"][index[is_known]]
    return records(FOUND, position=keyed["position"], key=keyed["key"], theirs=theirs)


def _ask(task: Task, block: int, files: RowFiles, naming: Naming, to: Exchange) -> list[Spill]:
    return send(to, task.url("values"), naming.of(exchange.load(files.keys, KEYED)), block)


def _meet(
    task: Task, listed: Sequence[Parcel], asked: Sequence[Parcel], by_block: Exchange
) -> list[Spill]:
    theirs, ours = exchange.load(listed, VALUE), exchange.load(asked, VALUE)
    index, is_known = find_hashes(theirs["hash"], ours["hash"])
    replies = theirs.take(index[is_known])
    replies["bucket"] = ours["number"][is_known]
    return by_block.send(task.url("known"), replies)
