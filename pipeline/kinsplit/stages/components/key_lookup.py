"""A semi-join: which rows have a key value that is in a list, such as a reference or a history."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Records, find_hashes, first_equal, records
from kinsplit.core.spelling import folded
from kinsplit.engine import BUCKET, Bucket, Budget, Executor, Matches, Shuffle, Shuffled, join_into
from kinsplit.storage import scratch
from kinsplit.storage.scratch import Ranges
from kinsplit.tables.columns.definitions import key_parts
from kinsplit.tables.columns.key_values import KEYED

#: The hash of a key's name and value. `number` is the partition that probes, or a row of the list.
VALUE = np.dtype([("hash", np.uint64, 2), ("number", np.int64), BUCKET], align=True)
#: A row with a value of key number `key`, and the first row of the list that has it too.
FOUND = np.dtype([("position", np.int64), ("key", np.int64), ("theirs", np.int64)])


def key_name(key: str) -> str:
    """Return a key's canonical name, which ignores letter case and the order of its parts."""
    return "+".join(sorted(map(folded, key_parts(key))))


class KeySalts(NamedTuple):
    """Salts the hashes of values with their key's name, so that they compare across jobs."""

    keys: Sequence[str]

    def of(self, keyed: Records) -> Array:
        """Return the salted (records, 2) hashes of `KEYED` records."""
        digests = (hashlib.sha256(key_name(key).encode()).digest()[:16] for key in self.keys)
        salts = np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)
        result: Array = keyed["hash"] ^ salts[keyed["key"]]
        return result


def by_value(budget: Budget, keys: Sequence[Ranges], listed_values: int) -> Shuffle:
    """Plan the shuffle of `VALUE` records for a list and for the partitions' `KEYED` records."""
    return Shuffle.by_hash(budget, VALUE, listed_values + sum(map(scratch.count, keys)))


def distinct(hashes: Array, number: Array | int = 0) -> Records:
    """Return a `VALUE` record for the first of each hash, so that no value overloads a bucket."""
    values = records(VALUE, hash=hashes, number=number)
    return values.compress(first_equal(*hashes.T) == np.arange(len(values)))


def look_up(
    executor: Executor, keys: Sequence[Ranges], naming: KeySalts, to: Shuffle, listed: Shuffled
) -> Shuffled:
    """Return a bucket for each partition, with the values that both it and the list have.

    `listed` are the list's `VALUE` records, shuffled by `to`. Pass each bucket to `matching_rows`.
    """
    probe = to.map(executor, "probe-values", _values, [(*job, naming) for job in enumerate(keys)])
    back = Shuffle(VALUE, len(keys), executor.budget.fan_out)
    return join_into(back, executor, "join-values", listed, probe, _replies)


def matching_rows(keys: Ranges, naming: KeySalts, bucket: Bucket) -> Records:
    """Return a `FOUND` record for each value of a partition's rows that its bucket has."""
    keyed, known = scratch.load(keys, KEYED), bucket.load()
    index, is_known = find_hashes(known["hash"], naming.of(keyed))
    keyed, theirs = keyed.compress(is_known), known["number"][index[is_known]]
    return records(FOUND, position=keyed["position"], key=keyed["key"], theirs=theirs)


def _values(partition: int, keys: Ranges, naming: KeySalts) -> Records:
    return distinct(naming.of(scratch.load(keys, KEYED)), partition)


def _replies(matches: Matches) -> Records:
    listed, probes = matches.pairs()
    listed["bucket"] = probes["number"]
    return listed
