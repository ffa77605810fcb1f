"""The join against Python's dictionaries."""

from collections import Counter

import numpy as np
import pytest

from kinsplit.core.arrays import flatten, records
from kinsplit.engine import Shuffle, hash_join
from kinsplit.storage import scratch

ROW = np.dtype([("hash", np.uint64, 2), ("row", np.int64)])
PAIR = np.dtype([("build", np.int64), ("row", np.int64)])


def sides(executor, seed):
    """Keys that repeat on both sides, and that share their first word with other keys."""
    rng = np.random.default_rng(seed)
    build, probe = (rng.integers([60, 4], size=(rows, 2)) for rows in (150, 900))
    probe[::3] = build[0]
    shuffle = Shuffle(ROW, 7, fan_out=3, key="hash")

    def shuffled(name, keys):
        rows = records(ROW, row=np.arange(len(keys)), hash=keys)
        return shuffle.stored(executor, name, scratch.put(executor.url(name), rows))

    keys = [list(map(tuple, side.tolist())) for side in (build, probe)]
    return *keys, shuffled("build", build), shuffled("probe", probe)


def expected_pairs(build, probe):
    first = {key: row for row, key in reversed(list(enumerate(build)))}
    return sorted((first[key], row) for row, key in enumerate(probe) if key in first)


def describe(task, matches) -> tuple[list[tuple[int, int]], list[int], list[int]]:
    build, probe = (side["row"] for side in matches.pairs())
    pairs = list(zip(build.tolist(), probe.tolist(), strict=True))
    return pairs, matches.unmatched()["row"].tolist(), probe[matches.are_ambiguous()].tolist()


@pytest.mark.parametrize("seed", range(2))
def test_each_probe_meets_the_first_build_record_with_its_key(stage, seed):
    build, probe, *shuffled = sides(executor := stage(task_bytes=4000), seed)
    results = hash_join.join(executor, "join", *shuffled, describe)
    pairs, unmatched, ambiguous = (sorted(flatten(part)) for part in zip(*results, strict=True))
    counts = Counter(build)
    assert pairs == expected_pairs(build, probe)
    assert unmatched == [row for row, key in enumerate(probe) if not counts[key]]
    assert ambiguous == [row for row, key in enumerate(probe) if counts[key] > 1]


def emit(matches):
    build, probe = matches.pairs()
    assert len(matches.probe) * ROW.itemsize <= 4000
    return records(PAIR, build=build["row"], row=probe["row"])


def test_a_skewed_probe_side_is_joined_within_the_budget(stage):
    build, probe, *shuffled = sides(executor := stage(task_bytes=4000), 0)
    joined = hash_join.join_into(Shuffle(PAIR, 2, 3, "row"), executor, "join", *shuffled, emit)
    pairs = flatten(bucket.load()[["build", "row"]].tolist() for bucket in joined)
    assert sorted(pairs) == expected_pairs(build, probe)
