"""Corpora of the kinds that break dedup tools."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from kinsplit import InputError
from kinsplit.config.tuning import Tuning
from tests import corpora, reference

CELLS = Tuning(exact_rows=0, cell_rows=50)
BOTH = pytest.mark.parametrize("tuning", [Tuning(), CELLS], ids=["exact", "cells"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@BOTH
def test_an_arc_is_one_giant_group_kept_in_train_with_a_warning(split, tmp_path, rng, tuning):
    arc = [corpora.unrelated(rng, 1)]
    for _ in range(1999):
        arc.append(corpora.turned(rng, arc[-1], 0.97))
    corpus = corpora.write(tmp_path, np.concatenate([*arc, corpora.unrelated(rng, 200)]))
    result = split(corpus, replace(tuning, cell_rows=300), threshold=0.95, search_recall=1).check()
    assert set(result["group_rows"][:2000]) == {2000}
    assert set(result["split"][:2000]) == {"train"}
    assert result.rows("test").sum() == result.rows("validation").sum() == 100
    for part in (str(result["group"][0]), "2,000 rows", "--threshold", "--max-group-rows"):
        assert part in result.warnings["giant_groups"]


@BOTH
def test_many_identical_vectors_cost_one_link_each(split, tmp_path, rng, tuning):
    one = corpora.unrelated(rng, 1)
    x = [np.tile(one, (20_000, 1)), corpora.turned(rng, one, 0.95), corpora.unrelated(rng, 50)]
    result = split(corpora.write(tmp_path, np.concatenate(x)), replace(tuning, partition_rows=6000))
    assert result["group_rows"].tolist() == [20_001] * 20_001 + [1] * 50
    assert len(pq.read_table(result.output / "links")) == 20_000


@pytest.mark.slow
def test_a_tight_blob_larger_than_a_task_gets_its_exact_components(split, tmp_path, rng):
    blob = corpora.turned(rng, np.tile(corpora.unrelated(rng, 1, 48), (45_000, 1)), 0.99)
    x = np.concatenate([blob, corpora.with_copies(rng, 5000)]).astype(np.float16)
    truth = reference.components(5000, reference.pairs(x[45_000:], x[45_000:], 0.9))
    order = rng.permutation(len(x))
    result = split(corpora.write(tmp_path, x[order]), Tuning(task_bytes=2**21), half_width=0.05)
    expected = np.concatenate([np.full(45_000, -1), truth])[order]
    assert reference.partition(result["group"]) == reference.partition(expected)


@BOTH
def test_no_pairs_at_all_give_a_valid_split(split, tmp_path, rng, tuning):
    result = split(corpora.write(tmp_path, corpora.unrelated(rng, 500)), tuning).check()
    assert result.report.recall.value is None
    assert len(pq.read_table(result.output / "links")) == 0


@BOTH
def test_all_rows_identical_is_refused(split, tmp_path, tuning):
    with pytest.raises(InputError, match=r"form 1 group, the largest of 300 rows"):
        split(corpora.write(tmp_path, np.ones((300, 8), np.float32)), tuning)


@pytest.mark.parametrize(("rows", "distinct"), [(5, 5), (175, 175), (1000, 3)])
@pytest.mark.parametrize("tuning", [Tuning(), Tuning(exact_rows=0, cell_rows=2, flat_cells=4)])
@pytest.mark.slow
def test_few_rows_or_few_distinct_vectors_are_no_trouble(split, tmp_path, rows, distinct, tuning):
    x = corpora.unrelated(np.random.default_rng(0), distinct)[np.arange(rows) % distinct]
    result = split(corpora.write(tmp_path, x), tuning).check()
    assert result.report.groups.count == distinct
    assert all(result.rows(name).any() for name in reference.KEPT)


def test_a_far_outlier_is_in_the_manifest(split, tmp_path, rng):
    x = corpora.unrelated(rng, 600) + 0.1
    x[17] = -1
    assert split(corpora.write(tmp_path, x), CELLS).check()["group_rows"][17] == 1


@BOTH
def test_bad_vectors_are_excluded_and_named(split, tmp_path, rng, tuning):
    x = corpora.unrelated(rng, 90).astype(np.float16)
    x[1, 5], x[3, 0], x[40], x[41], x[50] = np.nan, np.inf, 0, 0, 300
    x[9] = x[4]
    result = split(corpora.write(tmp_path, x), tuning).check()
    assert np.flatnonzero(result["reason"] == "bad_embedding").tolist() == [1, 3, 40, 41]
    assert np.flatnonzero(result["group_rows"] > 1).tolist() == [4, 9]
    assert "part-0.parquet, row 3; part-1.parquet, row 10" in result.warnings["bad_embedding"]


def test_only_bad_vectors_is_refused(split, tmp_path):
    with pytest.raises(InputError, match="finite, non-zero vector"):
        split(corpora.write(tmp_path, np.zeros((50, 8), np.float32)), CELLS)


def test_a_clique_is_reported_as_its_rows(split, tmp_path, rng):
    x = corpora.unrelated(rng, 200)
    x[:10] = corpora.turned(rng, np.tile(x[0], (10, 1)), 0.99)
    groups = split(corpora.write(tmp_path, x)).check().report.groups
    assert (groups.rows_in_groups, groups.largest_rows, groups.count) == (10, 10, 191)


def test_wide_flat_vectors_get_sketches_that_reject_rows_outside_the_sample(split, tmp_path, rng):
    x = rng.standard_normal((1500, 1024)).astype(np.float16)
    search = split(corpora.write(tmp_path, x)).check().report.search
    # In k of w even coordinates, unrelated rows are 2k/w apart, squared. Pairs are up to 0.2.
    assert 2 * min(search.search_sketch, search.seal_sketch) / 1024 > 0.2
