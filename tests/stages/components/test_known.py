"""Known pairs, against SciPy's components."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinsplit import InputError, Job, SettingsError
from kinsplit.core.arrays import find_hashes
from tests import corpora, reference

ROWS = 900


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpora.write(tmp_path_factory.mktemp("corpus"), label=np.arange(ROWS) % 3)


@pytest.mark.parametrize("tuning", [None, corpora.TINY])
def test_known_pairs_tie_their_rows(split, corpus, tmp_path, tuning):
    rng = np.random.default_rng(0)
    star = np.stack([np.zeros(700, int), rng.integers(60, size=700)], axis=1)
    pairs = np.concatenate([rng.integers(ROWS + 20, size=(200, 2)), star])
    pq.write_table(pa.table({"a": pairs[:, 0], "b": pairs[:, 1]}), tmp_path / "many.parquet")
    # As pandas writes whole numbers beside a gap, and as a tool writes that it found nothing.
    (tmp_path / "few.csv").write_text("score,A,B\n0.9, 800 ,801.0\n0.8,802,\n")
    (tmp_path / "none.csv").write_text("a,b\n")
    files = [tmp_path / name for name in ("many.parquet", "few.csv", "none.csv")]
    result = split(corpus, tuning, pairs=files, pair_columns="a, b")

    known = pairs[(pairs < ROWS).all(axis=1)]
    truth = reference.components(ROWS, [*known, (800, 801)])
    assert reference.partition(result["group"]) == reference.partition(truth)
    counts = [(table.rows, table.ties, table.unknown_ids) for table in result.report.inputs.pairs]
    ties = np.sum(known[:, 0] != known[:, 1])
    assert counts == [(900, ties, np.sum(pairs >= ROWS)), (2, 1, 1), (0, 0, 0)]
    assert "1 ids in" in result.warnings["unknown_ids"]
    assert "none.csv (--pairs) has no rows" in result.warnings["no_pairs"]
    assert "no_ties" not in result.warnings
    named = set(pq.read_table(result.output / "links")["key"].to_pylist())
    assert named == {f"--pairs {file}" for file in files[:2]}


def test_a_list_that_matches_nothing_shows_an_id_of_each_side(split, corpus, tmp_path):
    (tmp_path / "pairs.csv").write_text("id_a,id_b\n1.jpg,2.jpg\n")
    with pytest.raises(InputError, match=r"ids such as '0', and the table such as '1.jpg'"):
        split(corpus, pairs=tmp_path / "pairs.csv")
    with pytest.raises(InputError, match=r"no column 'left' \(--pair-columns\)"):
        split(corpus, pairs=tmp_path / "pairs.csv", pair_columns=["left", "right"])
    (tmp_path / "accents.csv").write_text("id_a,id_b\ne\u03011,e\u03012\n", "utf-8")
    with pytest.raises(InputError, match=r"such as '\xe90'.*such as 'e\\u03011'"):
        split(corpus, pairs=tmp_path / "accents.csv", exact_keys=True, derive=["id='\xe9' || id"])
    result = split(corpus, pairs=tmp_path / "pairs.csv", derive=["id=id::varchar || '.jpg'"])
    assert result.report.groups.rows_in_groups == 2


def test_a_pair_may_spell_an_id_another_way_and_ids_stay_exact(split, tmp_path):
    ids = ["a.jpg", "A.jpg", *(f"im{n}.jpg" for n in range(2, 900))]
    corpus, path = corpora.write(tmp_path, id=ids), tmp_path / "pairs.csv"
    path.write_text("id_a,id_b\nA.jpg,im2.jpg\nIM3.JPG,im 899.jpg\nim4.jpg,gone.jpg\n")
    result = split(corpus, corpora.TINY, pairs=path)
    tied = {group for group in reference.partition(result["group"]) if len(group) > 1}
    assert tied == {frozenset({1, 2}), frozenset({3, 899})}
    assert result.report.inputs.pairs[0].unknown_ids == 1
    assert split(corpus, pairs=path, exact_keys=True).report.inputs.pairs[0].ties == 1
    path.write_text("id_a,id_b\nA.JPG,im2.jpg\n")
    with pytest.raises(InputError, match=r"no row has the id 'A\.JPG', and several"):
        split(corpus, pairs=path, independent=True)


@pytest.mark.parametrize("columns", ["a", "a,b,c", "a,A", "a,", ["a,b", "c"], 3])
def test_pair_columns_are_two(columns):
    with pytest.raises(SettingsError, match="give two different columns"):
        Job(metadata="m", output="o", pairs="p", pair_columns=columns)


def test_hashes_that_share_a_word_are_told_apart():
    rng = np.random.default_rng(0)
    keys, wanted = (rng.integers(12, size=(rows, 2)).astype(np.uint64) for rows in (60, 300))
    listed = keys.tolist()
    index, found = find_hashes(keys, wanted)
    expected = [listed.index(key) if key in listed else -1 for key in wanted.tolist()]
    assert np.where(found, index, -1).tolist() == expected
    assert not find_hashes(keys[:0], wanted)[1].any()
