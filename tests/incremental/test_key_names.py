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


@pytest.mark.parametrize("text", ["patient", "=a", "a=", "a+=b"])
def test_a_renaming_has_two_keys(text):
    with pytest.raises(SettingsError, match="--renamed-key"):
        Job(metadata="m", series="s", renamed_key=text)
