"""Giants that are cut into pieces, against brute force."""

import numpy as np
import pytest

from kinsplit.config.tuning import Tuning
from kinsplit.core.errors import BrokenPromiseError
from kinsplit.stages.seal.giant_neighbors import Neighbors, find_neighbors
from tests import corpora, reference
from tests.steps import replace_work

CUT = {"giant_groups": "cut", "test_size": 60, "validation_size": 60, "max_excluded_share": 1}
POOR = Tuning(
    partition_rows=300,
    task_bytes=16_000,
    fan_out=3,
    exact_rows=0,
    cell_rows=12,
    max_cells_per_row=1,
)


def frames(rng, rows=500):
    """A chain in which each frame pairs with the next few, and then smaller groups."""
    walk = np.cumsum(rng.standard_normal((rows + 30, 48)), axis=0)
    chain = corpora.unit(walk[30:] - walk[:-30])
    return np.concatenate([chain, corpora.with_copies(rng, 300)], dtype=np.float32)


def tracks(rows):
    return [n // 10 if n < 500 else None for n in range(rows)]


def beside(result, name):
    near = np.zeros(len(result["id"]), bool)
    x = result.corpus.vectors
    near[[b for _, b in reference.pairs(x[result.rows(name)], x, 0.9)]] = True
    return near


@pytest.mark.parametrize(("tuning", "keys"), [(None, []), (POOR, ["track"])])
@pytest.mark.slow
def test_pieces_are_held_out_and_only_their_neighbours_excluded(split, tmp_path, tuning, keys):
    corpus = corpora.write(tmp_path, frames(np.random.default_rng(0)), track=tracks(800))
    result = split(corpus, tuning, group_by=keys, **CUT).check()
    assert len(set(result.true_groups[:500])) == 1
    pieces = np.arange(500) // (10 if keys else 1)
    assert reference.partition(result["group"][:500]) == reference.partition(pieces)
    assert all(result.rows(name)[:500].any() for name in reference.KEPT)
    assert [result.rows(name).sum() for name in ("validation", "test")] == [60, 60]
    near = (beside(result, "test") | beside(result, "validation")) & result.rows("excluded")
    assert np.array_equal(result.rows("excluded"), near)
    assert result.report.excluded.keys() == {"near_held_out"}
    assert "no pair and no key crosses" in result.report.guarantee.statement
    assert "500 rows" in result.warnings["cut_giants"]


@pytest.mark.slow
def test_a_piece_that_comes_to_pair_with_what_has_trained_is_retired(split, tmp_path):
    x = frames(np.random.default_rng(1))
    first = split(corpora.write(tmp_path / "a", x, track=tracks(800)), group_by="track", **CUT)
    same = split(first.corpus, group_by="track", previous=first.output, **CUT).check()
    assert np.array_equal(same["split"], first["split"])

    test, train = (np.flatnonzero(first.rows(name))[0] for name in ("test", "train"))
    other = np.flatnonzero(first.rows("test")[:500])[-1]
    changed = np.concatenate([x, x[[other]]])
    changed[train] = x[test]
    corpus = corpora.write(tmp_path / "b", changed, track=tracks(801))
    result = split(corpus, group_by="track", previous=same.output, **CUT).check()
    assert result["reason"][[test, 800]].tolist() == ["bridge", "near_held_out"]
    assert result["split"][[train, other]].tolist() == ["train", "test"]


def test_pieces_whose_neighbours_were_not_found_are_not_published(split, tmp_path, monkeypatch):
    def forgetful(executor, sources, *_) -> Neighbors:
        return Neighbors([[] for _ in sources], [])

    replace_work(monkeypatch, find_neighbors, forgetful)
    with pytest.raises(BrokenPromiseError, match="may pair with another split's piece"):
        split(corpora.write(tmp_path, frames(np.random.default_rng(0))), **CUT)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_lone_chain_is_cut_and_its_rare_class_stays_in_train(split, tmp_path, seed):
    labels = np.isin(np.arange(500), [250, 251, 252])
    corpus = corpora.write(tmp_path, frames(np.random.default_rng(0))[:500], label=labels)
    settings = CUT | {"test_size": 20, "validation_size": 20, "seed": seed}
    result = split(corpus, label="label", min_per_class=1, **settings).check()
    assert result.report.groups.cut_rows == 500
    assert result.rows("train")[labels].any()
