import numpy as np
import pytest
from sklearn.model_selection import StratifiedGroupKFold

from kinsplit.config.tuning import Tuning
from kinsplit.core.arrays import records
from kinsplit.stages.sampling import draw, pool, quotas
from kinsplit.stages.sampling.class_counts import Shares
from kinsplit.stages.sampling.sizing import SizeTarget
from tests import corpora, reference

HELD = ("validation", "test")


def chances(sizes, labels, need, seeds):
    """How often each group is drawn."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    entries = records(pool.ENTRY, group=groups, rows=1, count=1, **{"class": labels})
    classes, counts = np.unique(labels.astype(np.uint64), return_counts=True)
    shares = Shares(classes, np.zeros(len(classes), np.int64), counts / len(labels))
    candidates = draw.as_pool(pool.combine_entries([entries]), shares)
    target = need.target(sizes.sum(), (sizes**2).sum())
    drawn = [
        draw.draw(candidates, draw.Goal(need, target, need.rows, 1, seed), shares, np.empty(0, int))
        for seed in range(seeds)
    ]
    return np.bincount(np.concatenate(drawn), minlength=len(sizes)) / seeds


@pytest.mark.parametrize(
    "need", [SizeTarget(400, None, 1), SizeTarget(2000, 40, 1)], ids=["rows", "formula"]
)
@pytest.mark.slow
def test_a_large_group_is_as_likely_to_be_drawn_as_a_single_image(need):
    rng = np.random.default_rng(0)
    sizes = np.array([1] * 1500 + [3] * 200 + [10] * 60 + [*range(20, 60, 2)])
    labels = np.repeat(rng.integers(4, size=len(sizes)), sizes)
    labels = np.where(rng.random(len(labels)) < 0.3, rng.integers(4, size=len(labels)), labels)
    chance = chances(sizes, labels, need, seeds=150)
    for kind in (sizes == 3, sizes == 10, sizes >= 20):
        assert chance[kind].mean() == pytest.approx(chance[sizes == 1].mean(), rel=0.07)
    assert 0 < chance[sizes == 1].min() <= chance[sizes == 1].max() < 0.4


def test_the_rarest_classes_have_their_chance():
    labels = np.concatenate([np.repeat(np.arange(100), 2), np.repeat(np.arange(100, 200), 4)])
    chance = chances(np.ones(600, int), labels, SizeTarget(60, None, 1), seeds=100)
    assert chance[:200].mean() == pytest.approx(0.1, rel=0.1)


def test_what_a_class_has_no_room_for_goes_to_the_others():
    filled = quotas.fill(np.array([0.5, 0.3, 0.1, 0.1]), np.array([10.0, 99, 99, 0]), 50)
    assert filled == pytest.approx([10, 30, 10, 0])


def test_mixed_groups_are_balanced_as_well_as_scikit_learn_does(split, tmp_path):
    rng = np.random.default_rng(0)
    key = np.repeat(np.arange(600), rng.geometric(0.1, 600))
    labels = np.where(rng.random(len(key)) < 0.5, key % 3, rng.choice(6, len(key)))
    corpus = corpora.write(tmp_path, key=key, label=labels)
    result = split(corpus, group_by="key", label="label", test_size=0.2).check()
    folds = StratifiedGroupKFold(5).split(key, labels, key)
    theirs = np.mean([reference.class_distance(labels, test) for _, test in folds])
    ours = reference.class_distance(labels, result.rows("test"))
    assert ours <= max(theirs, 0.002)
    assert result.report.balance["label"].distance["test"] == pytest.approx(ours)


def test_many_classes_in_sorted_shards_are_stratified(split, tmp_path):
    labels = np.repeat(np.arange(20_000), 10)
    corpus = corpora.write(tmp_path, shards=8, label=labels)
    tuning = Tuning(task_bytes=2**21)
    result = split(corpus, tuning, label="label", test_size=0.2, validation_size=0.1)
    for name, rows in (("train", 7), ("validation", 1), ("test", 2)):
        assert set(np.bincount(labels[result.rows(name)])) == {rows}


def test_a_class_in_one_group_stays_in_train_with_a_warning(split, tmp_path):
    key = np.arange(400) // 4
    corpus = corpora.write(tmp_path, key=key, label=np.where(key < 20, key, 99))
    result = split(corpus, group_by="key", label="label").check()
    assert set(result["split"][:80]) == {"train"}
    assert "20 ('0', '1', '10', ...)" in result.warnings["single_group_classes"]


def test_every_class_is_in_train_and_those_not_held_out_are_reported(split, tmp_path):
    labels = np.repeat(np.arange(51), [500] + [2, 3] * 25)
    result = split(corpora.write(tmp_path, label=labels), label="label").check()
    balance = result.report.balance["label"]
    assert len(set(labels[result.rows("train")])) == 51
    for name in HELD:
        missing = set(labels) - set(labels[result.rows(name)])
        assert balance.missing[name] == len(missing) > 0
        assert set(map(int, balance.missing_examples[name])) <= missing
        assert f"{name} lacks {len(missing)}" in result.warnings["missing_classes"]


def test_scarce_groups_of_a_class_are_shared_between_the_sets(split, tmp_path):
    key = np.concatenate([np.full(500, -1), np.arange(1020)])
    corpus = corpora.write(tmp_path, key=key, label=["a"] * 520 + ["b"] * 1000)
    result = split(corpus, group_by="key", label="label").check()
    assert [result.rows(name)[:520].sum() for name in HELD] == [10, 10]


def test_each_stratified_column_is_balanced(split, tmp_path):
    rng = np.random.default_rng(0)
    columns = {"x": rng.integers(5, size=4000), "y": rng.integers(7, size=4000)}
    corpus = corpora.write(tmp_path, key=np.arange(4000) // 2, **columns)
    result = split(corpus, group_by="key", stratify_by=["x", "y"]).check()
    for values in columns.values():
        assert all(reference.class_distance(values, result.rows(name)) < 0.004 for name in HELD)


def test_another_seed_gives_other_members_with_the_same_balance(split, tmp_path):
    key = np.arange(3000) // 3
    corpus = corpora.write(tmp_path, key=key, label=key % 4)
    results = [split(corpus, group_by="key", label="label", seed=seed) for seed in (0, 1)]
    assert 60 < (results[0].rows("test") & results[1].rows("test")).sum() < 180
    for result in results:
        assert np.bincount(key[result.rows("test")] % 4).tolist() == [150] * 4


def test_no_stratify_can_hold_out_whole_classes(split, tmp_path):
    corpus = corpora.write(tmp_path, person=np.arange(500) // 5)
    result = split(corpus, group_by="person", label="person", no_stratify=True).check()
    assert result.report.balance["person"].missing["train"] == 40
    assert "class_shares" not in result.warnings


def test_only_as_many_classes_leave_train_as_the_sets_need(split, tmp_path):
    key = np.repeat(np.arange(12), [5] * 10 + [15] * 2)
    corpus = corpora.write(tmp_path, key=key, label=np.minimum(key, 10))
    result = split(corpus, group_by="key", label="label").check()
    assert result.report.balance["label"].missing["train"] == 1
