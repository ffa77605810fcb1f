import hashlib

import numpy as np
import pyarrow as pa
import pytest

from kinsplit import InputError
from kinsplit.tuning import Tuning
from tests import corpora, reference


def groups_of(split, folder, shards, keys):
    """The tied rows of shards given as columns, among enough untied rows to split."""
    filler = {name: [None] * 30 for name in shards[0]}
    start = 0
    for number, columns in enumerate([*shards, filler]):
        rows = len(next(iter(columns.values())))
        table = pa.table({"id": np.arange(start, start + rows), **columns})
        corpora.write_shard(folder, f"part-{number}", table)
        start += rows
    corpus = corpora.Corpus(folder, pa.table({"id": np.arange(start)}), None)
    groups = reference.partition(split(corpus, group_by=keys)["group"])
    return {group for group in groups if len(group) > 1}


def test_missing_values_tie_nothing(split, tmp_path):
    shards = [{"k": ["", "", None, None]}, {"k": [np.nan, np.nan, 1.5, 1.5]}]
    assert groups_of(split, tmp_path, shards, "k") == {frozenset({6, 7})}


def test_a_value_ties_across_types(split, tmp_path):
    shards = [{"k": [7, 8]}, {"k": ["7", "08"]}, {"k": [7.0, 9.0]}]
    shards.append({"k": pa.array(["9", "7"]).dictionary_encode()})
    assert groups_of(split, tmp_path, shards, "k") == {frozenset({0, 2, 4, 7}), frozenset({5, 6})}


def test_columns_never_tie_each_other(split, tmp_path):
    shards = [{"x": [7, None, 7], "y": [None, 7, None]}]
    assert groups_of(split, tmp_path, shards, ["x", "y"]) == {frozenset({0, 2})}


def test_a_joined_key_needs_every_part_to_be_equal(split, tmp_path):
    x = ["ab", "a", "a:1", "a", "a", "a", "ab"]
    y = ["c", "bc", "b", "1:b", "", "", "c"]
    assert groups_of(split, tmp_path, [{"x": x, "y": y}], "x+y") == {frozenset({0, 6})}


def test_a_value_in_most_rows_is_one_group_on_a_tiny_budget(split, tmp_path):
    key = ["unknown" if n % 3 else f"v{n // 6}" for n in range(3000)]
    tuning = Tuning(block_rows=500, task_bytes=20_000, fan_out=3)
    result = split(corpora.write(tmp_path, key=key), tuning, group_by="key").check()
    assert result.report.groups.largest_rows == 2000
    assert "placeholder" in result.warnings["giant_groups"]


def test_a_group_is_numbered_by_the_least_hash_of_its_ids(split, tmp_path):
    result = split(corpora.write(tmp_path, key=np.arange(60) // 3), group_by="key")
    digests = [hashlib.md5(str(n).encode()).digest() for n in range(60)]
    hashes = np.array([int.from_bytes(digest[:8], "little") >> 1 for digest in digests])
    assert np.array_equal(result["group"], np.repeat(hashes.reshape(-1, 3).min(axis=1), 3))


def test_a_date_ties_its_midnight(split, tmp_path):
    days = pa.array([0, 1], pa.date32())
    shards = [{"k": days}, {"k": pa.array([0, 86_401], pa.timestamp("s"))}]
    assert groups_of(split, tmp_path, shards, "k") == {frozenset({0, 2})}


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([True], [1], "bool in .*part-0.parquet but int64 in .*part-1.parquet"),
        (pa.array([bytes(16)], pa.uuid()), ["0" * 32], "would not match"),
        (pa.array([0], pa.timestamp("ms")), ["1970-01-01T00:00"], "would not match"),
        ([2**60 + 1], [float(2**60 + 1)], "part-1.parquet, row 0, column 'k'.*too large"),
    ],
)
def test_types_whose_equal_values_would_not_tie_are_refused(
    split, tmp_path, first, second, message
):
    with pytest.raises(InputError, match=message):
        groups_of(split, tmp_path, [{"k": first}, {"k": second}], "k")


def test_a_key_without_values_is_a_warning(split, tmp_path):
    corpus = corpora.write(tmp_path, x=[""] * 50, y=np.arange(50))
    assert "'x'" in split(corpus, group_by=["x", "y"]).warnings["empty_key"]
