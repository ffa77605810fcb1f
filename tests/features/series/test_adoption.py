"""A folder of earlier splits becomes a series."""

import shutil

import pytest

import kinsplit
from kinsplit import InputError, OutputTakenError, SettingsError
from tests import corpora, reference
from tests.golden.test_release_0_1 import STORED
from tests.reference import Result
from tests.steps import stamps

SIZES = {"test_size": 0.2, "validation_size": 0.1}


def store_weeks(root, *names):
    """Release 0.1.0 drew weeks 8 to 10 afresh, on corpora 1 to 3. 8b continues 8 on corpus 3."""
    for name in names:
        shutil.copytree(STORED / f"weekly/week-{name}", root / f"week-{name}")


def ids(output, *splits):
    rows = reference.read_manifest(output).to_pylist()
    return {row["id"] for row in rows if row["split"] in splits}


def test_the_sets_avoid_what_any_fresh_draw_has_used(weekly, root):
    store_weeks(root, 8, 9, 10, "8b")
    olds = sorted(root.iterdir())
    (root / "current").symlink_to("week-9")
    trained, validated = (set().union(*(ids(o, s) for o in olds)) for s in ("train", "validation"))
    assert ids(root / "week-10", "test") & trained
    before = stamps(root)
    result = weekly(4, **SIZES).check()
    assert not ids(result.output, "test", "validation") & trained
    assert not ids(result.output, "test") & validated
    assert ids(root / "week-10", "test") - trained - validated <= ids(result.output, "test")
    assert trained & {*corpora.WEEKS[4]} <= ids(result.output, "train")
    assert abs(result.report.sizes["test"].rows - 64) <= 3
    assert "avoids what 3 splits have used" in result.warnings["new_test_set"]
    assert result.report.guarantee.unseen_trained_rows == len(trained - {*corpora.WEEKS[4]})
    assert before.items() <= stamps(root).items()
    runs = kinsplit.history(root).runs
    assert [run.name for run in runs] == ["week-8", "week-8b", "week-9", "week-10", "000001"]
    assert len({run.test_set for run in runs}) == 5

    for old in olds:
        shutil.rmtree(old)
    assert weekly(name="000001", **SIZES).report == result.report
    assert not ids(weekly(2, **SIZES).check().output, "test", "validation") & trained


def test_a_chain_of_release_0_1_goes_on(weekly, root, client, tmp_path):
    store_weeks(root, 8, "8b")
    result = weekly(3, **SIZES).check()
    assert reference.rows_by_id(result.output).equals(reference.rows_by_id(root / "week-8b"))
    assert [run.test_set for run in kinsplit.history(root).runs] == [1, 2, 2]
    deleted = ids(root / "week-8", "train") - {*corpora.WEEKS[3]}
    assert f"can no longer see {len(deleted)} trained rows" in result.report.guarantee.statement

    corpus = corpora.images(tmp_path / "corpus", range(200, 400), range(30, 200))
    job = kinsplit.Job(**corpus.settings, **SIZES, dropped_key="album", series=root)
    last = Result(corpus, job, kinsplit.run(job, client)).check()
    assert not {*corpus.column("image")[last.rows("test")]} & ids(root / "week-8b", "train")
    assert last.report.guarantee.unseen_trained_rows == len(deleted)


def test_a_folder_that_cannot_become_a_series_says_why(weekly, root):
    store_weeks(root, 8, 9)
    before = stamps(root)
    with pytest.raises(InputError, match=r"would be empty.*training in 1 other splits"):
        weekly(1, **SIZES, where=f"id in {tuple(ids(root / 'week-8', 'train'))}")
    with pytest.raises(SettingsError, match="week-9 was made with --id id"):
        weekly(id="image")
    with pytest.raises(OutputTakenError, match="not in the chain"):
        weekly(name="week-9")
    shutil.rmtree(root / "000001.work", ignore_errors=True)
    assert stamps(root) == before
    (root / "latest.json").write_text('{"path": "week-9"}')
    with pytest.raises(OutputTakenError, match=r"latest\.json was not written by kinsplit"):
        weekly()


@pytest.mark.slow
def test_the_codes_of_every_branch_count(weekly, root, client, tmp_path):
    draws = [weekly(week, f"w{week}", series=None, independent=True, seed=week) for week in (1, 3)]
    trained = set().union(*(ids(draw.output, "train") for draw in draws))
    corpus = corpora.images(tmp_path / "corpus", range(100, 380), range(100))
    sizes = {"test_size": 100, "validation_size": 0, "dropped_key": "album"}
    job = kinsplit.Job(**corpus.settings, **sizes, series=root)
    result = Result(corpus, job, kinsplit.run(job, client)).check()
    assert not {*corpus.column("image")[result.rows("test")]} & trained
    assert result.report.previous.deleted_codes == len(trained & {*range(100)})
    assert not result.report.guarantee.unseen_trained_rows


def test_one_split_of_the_same_shards_is_taken_in_as_it_is(weekly, root):
    first = weekly(1, "w1", series=None)
    assert weekly().report.unchanged
    assert kinsplit.open(root).report == first.report


@pytest.mark.slow
def test_a_linked_split_counts_and_a_damaged_one_is_not_passed_over(weekly, root, tmp_path):
    store_weeks(tmp_path, 8)
    root.mkdir()
    (root / "linked").symlink_to(tmp_path / "week-8")
    assert weekly(2, dry_run=True, **SIZES).report.settings["previous"] == f"{root}/linked"
    shutil.rmtree(tmp_path / "week-8/history")
    with pytest.raises(InputError, match=r"state\.json is missing"):
        weekly(**SIZES)


def test_a_merge_shows_no_labels_that_a_branch_hides(weekly, tmp_path):
    labelled = {"label": "odd", "derive": "odd=hash(image) % 2"}
    weekly(1, "w1", series=None, vault=tmp_path / "vault", **labelled)
    weekly(2, "w2", series=None, independent=True, **labelled)
    with pytest.raises(SettingsError, match="w1 hides its test labels"):
        weekly(3, **labelled)
