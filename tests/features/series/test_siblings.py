"""A run that would ignore what the splits beside it have trained on."""

import pytest

from kinsplit import SettingsError
from kinsplit.core.errors import DeniedError
from kinsplit.storage import store


@pytest.fixture
def alone(weekly):
    return lambda *arguments, **settings: weekly(*arguments, series=None, **settings)


def test_a_fresh_draw_beside_a_split_of_other_shards(alone, root, tmp_path, monkeypatch):
    first = alone(1, "w1")
    (root / "notes").mkdir()
    for name in ("_SUCCESS", "_CLAIM"):
        (root / "notes" / name).write_text("someone else's")
    assert alone(name="twin").report.fingerprint == first.report.fingerprint
    for settings in ({}, {"dry_run": True}, {"seed": 1}, {"half_width": 0.2}):
        with pytest.raises(
            SettingsError, match=r"w1 is a split.*--series.*--previous.*--independent"
        ):
            alone(2, "w2", **settings)
    assert not (root / "w2").exists()
    for settings in ({"independent": True}, {"output": tmp_path / "w2"}):
        assert alone(name="w2", dry_run=True, **settings).report.inputs.rows == 250

    def deny(url):
        raise DeniedError(url)

    monkeypatch.setattr(store, "folders_in", deny)
    assert alone(name="w2", dry_run=True).report.inputs.rows == 250


@pytest.mark.slow
def test_a_split_is_continued_once(alone, root, tmp_path):
    alone(1, "w1")
    second = alone(2, "w2", previous=root / "w1")
    assert alone(name="w2", previous=root / "w1").report == second.report
    moved = root.rename(tmp_path / "moved")
    for output in (moved / "w3", tmp_path / "elsewhere/w3"):
        with pytest.raises(SettingsError, match=r"moved/w2 has continued \S+/w1 already"):
            alone(3, output=output, previous=moved / "w1")
    fork = alone(output=moved / "w3", previous=moved / "w1", also_previous=moved / "w2").check()
    assert fork.report.previous.merged == {f"{moved}/w2": second.report.fingerprint}
    with pytest.raises(SettingsError, match=r"w3 has continued \S+/w2 already"):
        alone(output=moved / "w4", previous=moved / "w2")
    assert alone(output=moved / "w4", previous=moved / "w1", independent=True, dry_run=True)
