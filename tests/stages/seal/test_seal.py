from dataclasses import replace
from functools import wraps

import numpy as np
import pytest
from scipy.stats import binomtest

from kinsplit import InputError, Job, SettingsError
from kinsplit.config.tuning import Tuning
from kinsplit.stages.components import merge
from kinsplit.stages.seal import rounds, seal_cost
from kinsplit.stages.seal.verification import seal_round
from tests import corpora, reference
from tests.steps import replace_work

#: Each row goes to one cell of a handful of rows, and the sketch is all but useless.
CRIPPLED = Tuning(
    partition_rows=1000, exact_rows=0, cell_rows=8, max_cells_per_row=1, sketch_length=4
)


def leaking_rows(result):
    """Held-out rows with a pair outside their group."""
    held = result.rows("test") | result.rows("validation")
    near = reference.cosines(result.corpus.vectors[held], result.corpus.vectors) >= 0.9
    return int((near & (result["group"][held][:, None] != result["group"])).any(axis=1).sum())


@pytest.fixture
def corpus(tmp_path):
    rng = np.random.default_rng(0)
    return corpora.write(tmp_path, corpora.with_copies(rng, 3000), label=rng.integers(3, size=3000))


def test_the_seal_alone_restores_no_leak(split, corpus):
    result = split(corpus, CRIPPLED, label="label", half_width=0.06).check()
    assert result.report.recall.value < 0.95
    assert "--search-recall" in result.warnings["low_recall"]
    assert result.report.guarantee.seal_rounds > 1
    assert leaking_rows(result) == 0
    # Train shows what the search alone does.
    assert len(set(result["group"])) > 50 + len(set(result.true_groups))
    assert all(result.report.sizes[name].effective_rows >= 97 for name in ("validation", "test"))


@pytest.mark.slow
def test_merging_groups_gives_what_grouping_afresh_does(split, tmp_path, monkeypatch):
    corpus = corpora.messy(tmp_path, seed=3)
    settings = {"label": "label", "time": "taken", "half_width": 0.1, "max_excluded_share": 1}
    merged = split(corpus, CRIPPLED, **settings).check()
    monkeypatch.setattr(merge, "fits", lambda *_: False)
    afresh = split(corpus, CRIPPLED, **settings).check()
    assert merged.report.guarantee.seal_rounds > 1
    assert merged.report.groups == afresh.report.groups
    assert reference.rows_by_id(merged.report.output).equals(
        reference.rows_by_id(afresh.report.output)
    )


def test_a_chain_that_grows_past_the_limit_goes_back_to_train(split, tmp_path):
    rng = np.random.default_rng(1)
    chains = [corpora.unrelated(rng, 25)]
    for _ in range(11):
        chains.append(corpora.turned(rng, chains[-1], 0.91))
    corpus = corpora.write(tmp_path, np.concatenate([*chains, corpora.unrelated(rng, 700)]))
    result = split(corpus, CRIPPLED, max_group_rows=8, test_size=100, validation_size=100).check()
    assert result.report.recall.missed_pairs > 0
    assert set(result["split"][:300]) == {"train"}
    assert result.rows("test").sum() == result.rows("validation").sum() == 100


def test_the_seal_follows_chains_through_excluded_rows(split, tmp_path):
    rng = np.random.default_rng(2)
    first = corpora.unrelated(rng, 300)
    middle = corpora.turned(rng, first, 0.905)
    vectors = np.concatenate([first, middle, corpora.turned(rng, middle, 0.905)])
    corpus = corpora.write(tmp_path, vectors, label=[1] * 300 + [None] * 300 + [1] * 300)
    result = split(corpus, CRIPPLED, label="label", half_width=0.1).check()
    assert result.report.recall.missed_pairs > 0
    assert set(result["group_rows"][result.rows("test")]) == {3}
    assert result.report.excluded["unlabelled"] > 0


def test_recall_is_counted_over_the_pairs_of_held_out_rows(split, corpus):
    result = split(corpus, half_width=0.06)
    held = result.rows("test") | result.rows("validation")
    expected = len(reference.pairs(corpus.vectors[held], corpus.vectors, 0.9)) - held.sum()
    assert (result.report.recall.pairs, result.report.recall.value) == (expected, 1)
    assert result.report.guarantee.sealed_rows == held.sum()


def test_a_sampled_seal_says_so_and_bounds_the_leaks(split, corpus):
    result = split(corpus, replace(CRIPPLED, seal_sample_rows=200), seal="sample", test_size=0.3)
    guarantee = result.report.guarantee
    held = (result.rows("test") | result.rows("validation")).sum()
    assert guarantee.seal == "sample"
    assert "confidence" in guarantee.statement
    assert guarantee.sealed_rows < held / 2
    assert 0 < leaking_rows(result) / held <= guarantee.leaking_share_bound < 0.6


def test_a_sample_that_covers_every_row_is_exact(split, corpus):
    guarantee = split(corpus, seal="sample", half_width=0.1).report.guarantee
    assert (guarantee.seal, guarantee.leaking_share_bound) == ("exact", None)


@pytest.mark.parametrize(("sampled", "leaking"), [(1000, 0), (1000, 7), (5, 5)])
def test_the_bound_is_clopper_pearson(sampled, leaking):
    expected = binomtest(leaking, sampled, alternative="less").proportion_ci(0.95).high
    assert seal_cost.leak_bound(sampled, leaking, 0.95) == pytest.approx(expected)


def test_only_a_quadratic_seal_is_refused():
    settings = {"metadata": "m", "embeddings": "e", "threshold": 0.9, "output": "o"}
    seal_cost.check(Job(**settings), 20_000, 5 * 10**9)
    seal_cost.check(Job(**settings, seal="exact-any-cost"), 10**7, 10**8)
    with pytest.raises(SettingsError, match=r"1\.0e\+15.*exact-any-cost.*--seal sample"):
        seal_cost.check(Job(**settings), 10**7, 10**8)


@pytest.fixture
def with_giant(tmp_path, monkeypatch):
    monkeypatch.setattr(seal_cost, "MAX_HELD_OUT_ROWS", 200)
    monkeypatch.setattr(seal_cost, "MAX_COMPARISONS", 1)
    vectors = corpora.unrelated(np.random.default_rng(0), 600)
    return corpora.write(tmp_path / "giant", vectors, key=np.maximum(np.arange(600), 299))


def test_the_limit_counts_the_rest_of_a_held_out_rows_group(split, with_giant, steps):
    settings = {"group_by": "key", "test_where": "id = 0", "validation_size": 0}
    with pytest.raises(SettingsError, match="Sealing 300 rows of held-out groups"):
        split(with_giant, **settings, max_excluded_share=1)
    assert "seal" not in steps.stages
    tuning = Tuning(seal_sample_rows=100)
    result = split(with_giant, tuning, **settings, max_excluded_share=1, seal="sample")
    assert (result.report.guarantee.seal, result.report.guarantee.sealed_rows) == ("sample", 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"test_where": "id = 0"}, r"49\.8% of the rows would be excluded \(299 near_held_out\)"),
        ({"strict": True}, r"test reaches a half-width of 0\.0537"),
        ({"test_where": "id > 1", "max_excluded_share": 1}, "train set would be empty"),
    ],
)
def test_what_assign_can_foresee_is_refused_before_the_seal(
    split, with_giant, steps, settings, message
):
    with pytest.raises(InputError, match=message):
        split(with_giant, group_by="key", validation_size=0, seal="exact-any-cost", **settings)
    assert "assign" in steps.stages
    assert "seal" not in steps.stages


def test_a_chain_that_the_search_cut_in_many_places_takes_few_rounds(split, tmp_path):
    rng = np.random.default_rng(0)
    chain = [corpora.unrelated(rng, 1)]
    for _ in range(599):
        chain.append(corpora.turned(rng, chain[-1], 0.901))
    x = np.concatenate([*chain, corpora.unrelated(rng, 400)])
    corpus = corpora.write(tmp_path, x, is_test=np.arange(1000) == 0)
    settings = {"test_where": "is_test", "validation_size": 0, "max_excluded_share": 1}
    result = split(
        corpus, Tuning(exact_rows=0, cell_rows=50), search_recall=0.9, **settings
    ).check()
    assert result["group_rows"][0] == 600
    assert 4 <= result.report.guarantee.seal_rounds <= 8


@pytest.mark.slow
def test_pairs_that_were_missed_elsewhere_do_not_keep_the_seal_going(split, corpus, monkeypatch):
    monkeypatch.setattr(rounds, "_USUAL_ROUNDS", 1)
    monkeypatch.setattr(rounds, "_MIN_ROWS_AHEAD", 200)
    monkeypatch.setattr(rounds, "_COMPARISONS_AHEAD", 0)
    work, are_ahead = seal_round.work, []

    @wraps(work)
    def watched(*arguments):
        are_ahead.append(bool(arguments[-1].sizes_ahead))
        return work(*arguments)

    replace_work(monkeypatch, seal_round, watched)
    split(corpus, CRIPPLED, test_size=60, validation_size=0).check()
    assert are_ahead[:3] == [False, True, False]
    assert not any(are_ahead[::2])
