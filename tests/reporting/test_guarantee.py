"""The guarantee claims what was checked, and no more."""

import numpy as np
import pytest

from kinsplit import InputError
from tests import corpora


@pytest.mark.parametrize("settings", [{}, {"group_by": "empty"}, {"time": "taken"}])
def test_a_split_without_any_signal_is_not_checked(split, tmp_path, settings):
    taken = corpora.START + np.arange(100) * corpora.DAY
    corpus = corpora.write(tmp_path, empty=[" "] * 100, taken=taken)
    settings |= {"test_size": 20, "validation_size": 0}
    result = split(corpus, **settings)
    assert result.report.guarantee.statement.startswith("Not checked for leaks: ")
    assert "two splits" not in result.report.guarantee.statement
    assert "<h1>Not checked for leaks</h1>" in (result.output / "report.html").read_text()
    for output in (result.output, tmp_path / "strict"):
        with pytest.raises(InputError, match="Nothing ties the held-out rows"):
            split(corpus, **settings, strict=True, output=output)


def test_each_signal_is_counted_and_so_are_the_rows_without_one(split, tmp_path):
    rng, row = np.random.default_rng(0), np.arange(900)
    keys = {name: corpora.sometimes(rng, row // 2, 0.3) for name in ("a", "b")}
    (path := tmp_path / "pairs.csv").write_text(
        "id_a,id_b\n0,gone\n" + "".join(f"{n},{n + 1}\n" for n in range(700, 900, 2))
    )
    corpus = corpora.write(tmp_path, **keys)
    result = split(corpus, corpora.TINY, group_by=["a", "b"], pairs=path, folds=3)
    has = {name: values.is_valid().to_numpy(False) for name, values in keys.items()}
    bare, test, train = ~has["a"] & ~has["b"] & (row < 700), *map(result.rows, ("test", "train"))
    statement = result.report.guarantee.statement
    for name, mask in has.items():
        assert (
            f"{name!r} is in two splits: {mask[test].sum()} of {test.sum()} held-out" in statement
        )
    assert "100 of the 101 listed tie two rows" in statement
    assert f" {bare[test].sum()} held-out rows have no key's value" in statement
    assert f" {bare[train].sum()} of the {train.sum()} rows in the folds have no" in statement
    assert f"{bare.sum()} of the 900" in result.warnings["unchecked_rows"]
