"""Cross-validation folds, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import StratifiedGroupKFold, cross_val_score

import kinsplit
from kinsplit import InputError, SettingsError
from kinsplit.config.tuning import Tuning
from kinsplit.stages.seal import seal_cost
from tests import corpora, reference
from tests.corpora import DAY, START


def folds_of(result):
    return result.manifest["fold"].fill_null(-1).to_numpy()


@pytest.mark.parametrize(
    ("groups", "mean_rows", "tuning", "max_error"),
    [
        (40, 50, None, 0.05),
        (2000, 3, None, 0.001),
        (2000, 3, Tuning(partition_rows=1500, pool_rows=8000), 0.001),
    ],
)
def test_folds_are_as_even_as_those_of_scikit_learn(
    split, tmp_path, groups, mean_rows, tuning, max_error
):
    rng = np.random.default_rng(0)
    key = np.repeat(np.arange(groups), rng.geometric(1 / mean_rows, groups))
    labels = np.where(rng.random(len(key)) < 0.5, key % 3, rng.choice(6, len(key)))
    corpus = corpora.write(tmp_path, key=key, label=labels)
    result = split(corpus, tuning, group_by="key", label="label", folds=5, test_size=0).check()
    fold = folds_of(result)
    assert np.bincount(fold) == pytest.approx([len(key) / 5] * 5, rel=max_error)
    theirs = [test for _, test in StratifiedGroupKFold(5).split(key, labels, key)]
    distances = [
        np.mean([reference.class_distance(labels, part) for part in parts])
        for parts in ([fold == n for n in range(5)], theirs)
    ]
    assert distances[0] <= max(distances[1], 0.002)


def test_the_seal_covers_the_folds_where_that_is_affordable(split, tmp_path, monkeypatch):
    corpus = corpora.write(tmp_path, corpora.with_copies(np.random.default_rng(0), 900))
    poor = Tuning(partition_rows=400, exact_rows=0, cell_rows=12, max_cells_per_row=1)
    result = split(corpus, poor, folds=4).check()
    assert result.report.recall.missed_pairs
    assert result.report.guarantee.folds_sealed
    assert reference.partition(result["group"]) == reference.partition(result.true_groups)
    assert not result.rows("validation").any()

    monkeypatch.setattr(seal_cost, "MAX_HELD_OUT_ROWS", 500)
    monkeypatch.setattr(seal_cost, "MAX_COMPARISONS", 1)
    for more in ({}, {"dry_run": True}):
        with pytest.raises(SettingsError, match=r"all 900 rows.*--fold-seal sample"):
            split(corpus, poor, folds=4, **more)
    result = split(corpus, replace(poor, seal_sample_rows=250), folds=4, fold_seal="sample").check()
    guarantee, train = result.report.guarantee, result.rows("train")
    assert (guarantee.seal, guarantee.folds_sealed) == ("exact", False)
    assert "sampled rows of the folds" in guarantee.statement
    a, b = result.edges.T
    leaking = np.unique(a[(result["group"][a] != result["group"][b]) & train[a]])
    assert 0 < len(leaking) / train.sum() <= guarantee.fold_leaking_share_bound < 0.6


def test_cv_gives_indices_into_ids_in_any_order(split, tmp_path):
    rows = np.arange(300)
    labels = pa.array(rows % 2, mask=rows % 50 == 7)
    corpus = corpora.write(tmp_path, key=rows // 3, label=labels)
    result = split(corpus, group_by="key", label="label", folds=4, train_only="id % 3 = 2")
    ids = np.random.default_rng(0).integers(300, size=400)
    fold, opened = folds_of(result)[ids], kinsplit.open(result.output)
    assert opened.report == result.report
    for given in (ids, map(str, ids), pa.chunked_array([ids.astype(float)])):
        cv = opened.cv(given)
        for n, (train, validation) in enumerate(cv):
            is_scored = (fold == n) & (ids % 3 != 2) & (ids % 50 != 7)
            assert np.array_equal(train, np.flatnonzero((fold >= 0) & (fold != n)))
            assert np.array_equal(validation, np.flatnonzero(is_scored))
    assert len(cross_val_score(DummyClassifier(), ids[:, None], ids % 2, cv=cv)) == 4
    with pytest.raises(InputError, match=r"1 ids are not in .* such as '300'"):
        opened.cv([1, 300])


def test_with_time_the_folds_run_forward(split, tmp_path):
    rows = np.arange(1200)
    times = START + (rows**2 // 2000) * DAY
    corpus = corpora.write(tmp_path, key=rows // 5, taken=times)
    result = split(corpus, group_by="key", time="taken", gap="4d", folds=4).check()
    sizes = [fold.rows for fold in result.report.folds]
    assert max(sizes) < 1.1 * min(sizes)
    cv = kinsplit.open(result.output).cv(rows)
    assert [len(train) for train, _ in cv] == np.cumsum(sizes)[:-1].tolist()
    assert all(times[train].max() + 4 * DAY < times[later].min() for train, later in cv)


@pytest.mark.parametrize("time", [None, "taken"])
def test_a_continued_split_keeps_each_row_in_its_fold(split, tmp_path, time):
    def run(rows, **more):
        n = np.arange(rows)
        corpus = corpora.write(tmp_path / str(rows), key=n % 450, taken=START + n % 450 * DAY)
        return split(corpus, group_by="key", folds=3, time=time, **more).check()

    first = run(400)
    result = run(500, previous=first.output)
    assert np.array_equal(folds_of(result)[:400], folds_of(first))
    assert np.array_equal(folds_of(result)[450:], folds_of(first)[:50])


def test_too_few_groups_are_refused_and_a_small_corpus_is_told_of_folds(split, tmp_path):
    rows = np.arange(80)
    corpus = corpora.write(tmp_path, key=rows // 20, taken=START + rows // 20 * DAY)
    for time in (None, "taken"):
        with pytest.raises(InputError, match="2 of the 5 folds would be empty"):
            split(corpus, group_by="key", folds=5, time=time)
    result = split(corpus)
    assert "pass --folds" in result.warnings["size"]
    with pytest.raises(InputError, match="has no folds"):
        kinsplit.open(result.output).cv(rows)


@pytest.mark.parametrize("day", [0, 399])
def test_the_times_of_train_only_copies_cost_no_other_row(split, tmp_path, day):
    source = np.tile(np.arange(400), 2)
    corpus = corpora.write(
        tmp_path, key=source, taken=START + np.append(source[:400], [day] * 400) * DAY
    )
    result = split(corpus, group_by="key", time="taken", folds=4, train_only="id >= 400").check()
    assert np.bincount(folds_of(result)[:320]).tolist() == [80] * 4
    assert sum(result.report.train_only.values()) == 400


def test_kept_work_does_not_carry_the_folds_of_another_count(split, tmp_path):
    corpus = corpora.write(tmp_path, key=np.arange(200) // 2)
    settings = {"group_by": "key", "previous": split(corpus, group_by="key", folds=5).output}
    settings["independent"] = True
    shared = settings | {"work": tmp_path / "work", "keep_work": True}
    split(corpus, folds=5, **shared)
    reused, clean = (split(corpus, folds=3, **given).check() for given in (shared, settings))
    assert np.array_equal(folds_of(reused), folds_of(clean))
