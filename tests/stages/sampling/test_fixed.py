"""Sets that a condition decides, and rows that may only train."""

import numpy as np
import pytest

from kinsplit import InputError, Job, SettingsError
from tests import corpora
from tests.corpora import DAY, START

ROWS = np.arange(600)


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng = np.random.default_rng(1)
    return corpora.write(
        tmp_path_factory.mktemp("corpus"),
        corpora.with_copies(rng, len(ROWS)),
        site=corpora.sometimes(rng, rng.integers(12, size=len(ROWS)), 0.95),
        label=ROWS % 3,
        taken=START + ROWS * DAY,
    )


def tied_to(result, rows):
    return np.isin(result.true_groups, result.true_groups[rows])


def test_exactly_the_named_rows_are_the_sets(split, corpus):
    conditions = {"test_where": "site = 0", "validation_where": "site <= 1"}
    result = split(corpus, corpora.TINY, max_excluded_share=1, **conditions).check()
    test, named = corpus.column("site") == 0, corpus.column("site") == 1
    validation = named & ~tied_to(result, test)
    assert np.array_equal(result.rows("test"), test)
    assert np.array_equal(result.rows("validation"), validation)
    near = tied_to(result, test | named) & ~test & ~validation
    assert np.array_equal(result["reason"] == "near_held_out", near)
    assert f"has {validation.sum()} of the {named.sum()} rows" in result.warnings["fixed_set"]


def test_a_fixed_set_takes_its_rows_out_of_a_giant_and_the_other_is_drawn(split, corpus):
    settings = {"validation_where": "id < 20", "max_group_rows": 2, "test_size": 30}
    result = split(corpus, label="label", strict=True, **settings).check()
    assert np.array_equal(result.rows("validation"), ROWS < 20)
    assert result.rows("test").sum() == 30


@pytest.mark.parametrize(
    "settings",
    [{"test_where": "id >= 550"}, {"validation_where": "id BETWEEN 400 AND 449"}],
    ids=["test", "validation"],
)
def test_with_time_a_fixed_set_is_a_window(split, corpus, settings):
    result = split(corpus, time="taken", gap="3d", max_excluded_share=1, **settings).check()
    [name] = result.job.fixed_sets
    assert result.rows(name).sum() == 50
    assert all(result.rows(part).any() for part in ("train", "validation", "test"))


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        ({"test_where": "site = 99"}, InputError, "No row .* passes --test-where 'site = 99'"),
        ({"train_only": "true"}, InputError, "each passes --train-only"),
        ({"validation_where": "id > 500", "time": "taken"}, InputError, "none begins after the"),
        ({"test_where": "taken"}, SettingsError, "--test-where gives timestamp"),
        ({"train_only": "sight = 1"}, InputError, r"\(--train-only\). Did you mean 'site'"),
        (
            {"test_where": "id % 9 = 0", "validation_size": 0, "time": "taken"},
            InputError,
            "Train ends before the first row of a fixed set",
        ),
        (
            {"test_where": "id = 500", "validation_where": "id > 400", "time": "taken"},
            InputError,
            "time would not run forward",
        ),
    ],
)
def test_conditions_that_cannot_work(split, corpus, settings, kind, message):
    with pytest.raises(kind, match=message):
        split(corpus, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"test_where": "a", "test_size": 5},
        {"test_where": "a", "roll_forward": True},
        {"folds": 3, "validation_size": 5},
        {"folds": 3, "giant_groups": "cut"},
        {"folds": 3, "hold_out_old_groups": True},
        {"metric_sd": 1, "expected_accuracy": 0.5},
    ],
)
def test_a_combination_that_makes_no_sense_gives_its_reason(settings):
    with pytest.raises(SettingsError, match=r"conflict: \w"):
        Job(metadata="m", output="o", **settings)


def test_a_fixed_set_grows_with_new_rows_but_never_by_what_has_trained(split, tmp_path):
    settings = {"group_by": "key", "test_where": "site = 'far'", "validation_size": 10}
    columns = {"key": list(range(100)), "site": ["far"] * 10 + ["near"] * 90}
    first = split(corpora.write(tmp_path / "first", **columns), **settings)
    trained, moved = np.flatnonzero(first.rows("train"))[:2]
    columns["site"][moved] = "far"
    columns["key"] += [500, 3, int(trained), 4]
    columns["site"] += ["far", "far", "far", "near"]
    corpus = corpora.write(tmp_path / "next", **columns)
    result = split(corpus, **settings, previous=first.output).check()
    assert result["reason"][[moved, 102, 103]].tolist() == ["bridge", "bridge", "near_held_out"]
    assert np.flatnonzero(result.rows("test")).tolist() == [*range(10), 100, 101]
    assert "gained 2 rows" in result.warnings["fixed_set_changed"]
    with pytest.raises(SettingsError, match="was made with --test-where"):
        split(corpus, **settings | {"test_where": None}, previous=first.output)


@pytest.mark.parametrize("time", [{}, {"time": "taken", "undated": "train"}])
def test_augmented_rows_only_train_and_count_for_nothing(split, tmp_path, time):
    source = np.concatenate([ROWS, np.repeat(ROWS[ROWS % 3 == 0], 9)])
    is_copy = np.arange(len(source)) >= len(ROWS)
    taken = np.where(is_copy, np.datetime64("NaT", "us"), START + source * DAY)
    corpus = corpora.write(tmp_path, source=source, label=source % 3, copy=is_copy, taken=taken)
    settings = {"test_size": 0.2, "validation_size": 0.2, "label": "label", "group_by": "source"}
    result = split(corpus, train_only="copy", **settings, **time).check()
    for name in ("validation", "test"):
        assert np.bincount(source[result.rows(name)] % 3).tolist() == [40] * 3
    is_held = np.isin(source, source[result.rows("validation") | result.rows("test")])
    assert np.array_equal(result["reason"] == "train_only", is_copy & is_held)
    assert result.rows("train")[is_copy & ~is_held].all()
