"""A key that changes its name between runs."""

import numpy as np
import pytest

from kinsplit import Job, SettingsError
from tests import corpora

SIZES = {"test_size": 40, "validation_size": 0}


def visits(folder, key, week):
    """Every row but the first ten has a new id each week, so only its patient is known."""
    row = np.arange(200)
    return corpora.write(folder / str(week), id=row + 1000 * week * (row >= 10), **{key: row})


@pytest.fixture
def first(split, tmp_path):
    return split(visits(tmp_path, "patient", 0), group_by="patient", **SIZES)


def test_a_key_cannot_vanish_unsaid(split, first, tmp_path):
    corpus, settings = visits(tmp_path, "patient_id", 1), SIZES | {"previous": first.output}
    for wrong in ({}, {"renamed_key": "patient=other"}, {"dropped_key": "patent"}):
        with pytest.raises(
            SettingsError, match=r"--renamed-key 'patient=patient_id'.*--dropped-key"
        ):
            split(corpus, group_by="patient_id", **settings, **wrong)
    dropped = split(corpus, group_by="patient_id", dropped_key="Patient", **settings)
    assert (dropped.rows("test") & first.rows("train")).any()


def test_trained_values_follow_a_key_through_its_names(split, first, tmp_path):
    result, renamed = first, {"patient": "patient_id"}
    for week, (key, renaming) in enumerate(
        [("patient_id", renamed), ("patient_id", ()), ("person", "patient_id = person")], 1
    ):
        corpus = visits(tmp_path, key, week)
        if week < 3:
            corpus = corpora.write(tmp_path / f"few{week}", **corpus.table[:60].to_pydict())
        result = split(corpus, group_by=key, renamed_key=renaming, previous=result.output, **SIZES)
        assert result.rows("test").any()
        assert not (result.rows("test") & first.rows("train")[: len(corpus.table)]).any()


def test_a_renamed_column_may_change_the_order_of_a_keys_parts(split, tmp_path):
    """Each value has its mirror image, which must not be taken for it."""
    row, result = np.arange(200), None
    for week, (key, renaming) in enumerate(
        [("patient", ()), ("subject", "patient+site=site+subject"), ("a", "site+subject=site+a")]
    ):
        ids = row + 1000 * week * (row >= 10)
        corpus = corpora.write(tmp_path / str(week), id=ids, site=row // 14, **{key: row % 14})
        step = {"previous": result.output, "renamed_key": renaming} if result else {}
        earlier, result = result, split(corpus, group_by=f"site+{key}", **SIZES, **step)
        assert not earlier or np.array_equal(result["split"], earlier["split"])


def test_a_renaming_that_comes_late_is_a_change(split, tmp_path):
    settings = SIZES | {"series": tmp_path / "splits", "max_excluded_share": 1}
    first = split(visits(tmp_path, "patient", 0), group_by="patient", **settings)
    corpus, settings["group_by"] = visits(tmp_path, "person", 1), "person"
    split(corpus, dropped_key="patient", **settings)
    for is_unchanged in (False, True):
        result = split(corpus, renamed_key="patient=person", **settings)
        assert result.report.unchanged == is_unchanged
        assert not (result.rows("test") & first.rows("train")).any()


@pytest.mark.parametrize("text", ["patient", "=a", "a=", "a+=b", "a=b+c", "a+a=b+c"])
def test_a_renaming_has_two_keys(text):
    with pytest.raises(SettingsError, match="--renamed-key"):
        Job(metadata="m", series="s", renamed_key=text)
