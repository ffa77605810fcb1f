"""Each rule of a continued split, on a history made for it."""

import shutil

import numpy as np
import pytest

from kinsplit import InputError
from kinsplit.config.tuning import Tuning
from tests import corpora, reference
from tests.features.history.chains import HELD, Chain, World, row_of

pytestmark = pytest.mark.slow


@pytest.fixture
def begin(split, tmp_path):
    """A chain after its first run, and its world."""

    def first(rows=400, **settings):
        chain = Chain(split, World(tmp_path, 5, rows), **settings)
        chain.run()
        return chain, chain.world

    return first


def alone(chain, split):
    """The rows of a split that are tied to no other."""
    sizes = dict(zip(map(row_of, chain.last["id"]), chain.last["group_rows"], strict=True))
    return [row for row in chain.rows(split) if sizes[row] == 1]


def fingerprints(result):
    return [result.report.sizes[name].fingerprint for name in HELD]


def test_growth_leaves_the_held_out_sets_as_they_are_and_is_searched_alone(begin):
    chain, world = begin(test_size=0.1)
    first = chain.last
    [tied] = world.add_copies(chain.rows("test")[:1])
    others = world.add_unrelated(80) + world.add_copies(chain.rows("train")[:5], 0.999)
    world.shards = 7
    result = chain.run(is_shuffled=True)
    assert fingerprints(result) == fingerprints(first)
    assert chain.reason(tied) == "surplus"
    assert {chain.now[row] for row in others} == {"train"}
    assert result.report.previous.fresh_rows == 86
    assert reference.partition(result["group"]) == reference.partition(result.true_groups)
    assert "size" not in result.warnings


def test_the_earlier_split_wins_a_bridge_and_the_report_names_its_rows(begin):
    chain, world = begin()
    (train, *_), (first, second, *_) = alone(chain, "train"), alone(chain, "test")
    [validation, *_] = alone(chain, "validation")
    [far] = world.add_copies([train], album=["between"])
    [near] = world.add_copies([first], album=["between"])
    between = world.add_bridge(second, validation)
    result = chain.run()
    assert [chain.reason(row) for row in (first, second, between)] == ["bridge"] * 2 + ["surplus"]
    assert [chain.now[row] for row in (far, near, validation)] == ["train", "train", "validation"]
    named = {
        row_of(bridge.retired): [*map(row_of, bridge.by), row_of(bridge.to)]
        for bridge in result.report.previous.bridges
    }
    assert named == {first: [near, far, train], second: [between, validation]}
    assert "2 held-out rows" in result.warnings["bridges"]

    world.set_present([far, near, between], False)
    chain.run()
    assert [chain.reason(row) for row in (first, second)] == ["bridge"] * 2


def test_what_is_absent_or_filtered_for_a_while_keeps_its_past(begin):
    chain, world = begin()
    (test, filtered, *_), trained = alone(chain, "test"), chain.rows("train")[:200]
    album = next(filter(None, (world.columns["album"][row] for row in trained)))
    trained += [row for row, value in enumerate(world.columns["album"]) if value == album]
    world.set_present([test, *trained], False)
    chain.run(where=[f"id <> 'img{filtered}'"])
    # Only the key's value is left to show that this row must train.
    [keyed] = world.add_unrelated(1, album=[album])
    [free] = world.add_unrelated(1)
    chain.run(test_size=60)
    assert [chain.now[row] for row in (keyed, free, filtered)] == ["train", "test", "test"]
    world.set_present([test, *trained], True)
    chain.run(test_size=60)
    assert chain.now[test] == "test"
    assert {chain.now[row] for row in trained} == {"train"}


def test_a_set_is_topped_up_to_its_precision_from_new_groups_or_warns(begin):
    sizes = {"test_size": None, "validation_size": None, "max_held_out_share": 0.45}
    chain, world = begin(half_width=0.12, **sizes)
    assert "size" not in chain.last.warnings
    world.add_unrelated(6)
    short = chain.run(half_width=0.09)
    reached = short.report.sizes["test"].half_width
    assert "wholly new groups can top up the held-out sets: " in short.warnings["size"]
    assert f"test reaches a half-width of {reached:.3g}, not 0.09" in short.warnings["size"]
    assert [short.report.previous.changes[name].added for name in HELD] != [0, 0]
    world.add_unrelated(200)
    result = chain.run(half_width=0.09)
    for name in HELD:
        assert 43 <= reference.effective_rows(result["group"][result.rows(name)]) < 45
    assert "size" not in result.warnings


def test_old_work_is_reused_only_where_it_proves_something(begin):
    chain, world = begin(threshold=0.95)
    (test, *_), (train, *_) = alone(chain, "test"), alone(chain, "train")
    world.vectors[train] = corpora.turned(world.rng, world.vectors[[test]], 0.99)[0]
    assert chain.run().report.previous.fresh_rows == 1
    assert chain.reason(test) == "bridge"

    # These are joined through the middle one alone.
    a, b, c = world.add_unrelated(3)
    world.vectors[[a, c]] = corpora.turned(world.rng, world.vectors[[b, b]], 0.96)
    chain.run()
    world.set_present([b], False)
    assert chain.run().report.previous.fresh_rows == 2

    result = chain.run(threshold=0.9)
    assert result.report.previous.fresh_rows == result.report.inputs.rows
    assert result.report.previous.changes["test"].retired


def test_a_sampled_seal_proves_nothing_to_the_next_run(split, tmp_path):
    tuning = Tuning(seal_sample_rows=10)
    chain = Chain(split, World(tmp_path, 5, 300), tuning)
    assert chain.run(seal="sample").report.guarantee.seal == "sample"
    report = chain.run().report
    assert (report.previous.fresh_rows, report.guarantee.seal) == (300, "exact")


def test_cutoffs_stay_until_they_are_rolled_forward(begin):
    chain, world = begin(time="taken", max_excluded_share=0.5)
    first, old_test = chain.last.report, chain.rows("test")
    late = world.add_unrelated(900, days=400)
    for _ in range(2):
        result = chain.run()
        assert {chain.reason(row) for row in late} == {"outside_window"}
        assert result.report.previous.late_rows == 900
        assert "--roll-forward" in result.warnings["late_rows"]
        assert [result.report.sizes[name] for name in HELD] == [first.sizes[n] for n in HELD]

    rolled = chain.run(roll_forward=True)
    assert all(rolled.report.sizes[name].cutoff > first.sizes[name].cutoff for name in HELD)
    assert {chain.now[row] for row in old_test} == {"train"}
    assert rolled.report.previous.new_test_set
    assert "new_test_set" in rolled.warnings
    assert fingerprints(chain.run()) == fingerprints(rolled)


def test_rolling_forward_never_tests_on_what_was_in_an_earlier_split(begin):
    chain, world = begin(time="taken", max_excluded_share=1)
    trained, validated = alone(chain, "train")[:10], alone(chain, "validation")
    new = world.add_unrelated(20, days=5)
    for row in trained + validated:
        world.columns["taken"][row] = world.columns["taken"][new[0]]
    chain.run(roll_forward=True)
    assert {chain.now[row] for row in trained} == {"excluded"}
    assert "test" not in {chain.now[row] for row in validated}


def test_a_late_copy_of_a_row_that_trained_once_is_never_held_out(split, tmp_path):
    world = World(tmp_path, 5, 400)
    originals = np.argsort(world.columns["taken"])[:20].tolist()
    copies = world.add_copies(originals, 1, days=1)
    chain = Chain(split, world, time="taken", max_excluded_share=1)
    chain.run()
    assert {chain.now[row] for row in originals} == {"train"}
    world.set_present(
        np.flatnonzero(np.isin(chain.last["group"], chain.last["group"][copies])), False
    )
    world.set_present(copies, True)
    world.add_unrelated(100, days=1)
    chain.run(roll_forward=True)
    assert not {chain.now[row] for row in copies} & {*HELD}


def test_a_known_pair_of_a_deleted_training_row_trains(begin):
    chain, world = begin(validation_size=0)
    gone, new = alone(chain, "train")[:5], world.add_unrelated(10)
    world.set_present(gone, False)
    world.known = list(zip(gone, new, strict=False))
    chain.run(test_size=60)
    assert [chain.now[row] for row in new] == ["train"] * 5 + ["test"] * 5


def keyed(folder, ids, size=10):
    ids = np.array(ids)
    return corpora.write(folder, id=ids, a=ids % 10_000 // size, b=ids % 10_000 // size + 1)


def test_a_given_size_does_not_erode(split, tmp_path):
    settings = {"group_by": ["a"], "test_size": 100, "validation_size": 0}
    ids, result = np.arange(600), split(keyed(tmp_path / "0", range(600)), **settings)
    for turn in range(1, 5):
        ids = np.setdiff1d(ids, result["id"][result.rows("test")][:14])
        ids = np.append(ids, 1000 * turn + np.arange(80))
        result = split(keyed(tmp_path / str(turn), ids), **settings, previous=result.output)
        assert abs(result.report.sizes["test"].rows - 100) <= 5


@pytest.mark.parametrize("size", [{"test_size": 100}, {"half_width": 0.06}])
def test_a_top_up_that_does_harm_is_not_made(split, tmp_path, size):
    settings = {"group_by": ["a"], "validation_size": 0, "max_held_out_share": 0.4, **size}
    first = split(keyed(tmp_path / "first", range(600), 1), **settings)
    ids = np.setdiff1d(first["id"], first["id"][first.rows("test")][:1])
    corpus = keyed(tmp_path / "next", [*ids, *(999 + 10_000 * np.arange(90))], 1)
    result = split(corpus, **settings, previous=first.output)
    assert result.report.previous.changes["test"].added == 0


def test_the_order_of_a_keys_parts_changes_nothing(split, tmp_path):
    first = split(keyed(tmp_path / "first", range(600)), group_by=["a+b"], validation_size=0)
    ids = np.where(first.rows("train"), first["id"] + 10_000, first["id"])
    settings = {"group_by": ["B+a"], "validation_size": 0, "max_held_out_share": 0.4}
    result = split(keyed(tmp_path / "next", ids), **settings, previous=first.output)
    assert np.array_equal(result["split"], first["split"])
    dropped = {"group_by": [], "dropped_key": "b+a", "independent": True}
    unkeyed = split(result.corpus, **settings | dropped, previous=first.output)
    assert "480 rows have left train" in unkeyed.warnings["replaced_rows"]

    shutil.rmtree(first.output)
    again = split(result.corpus, **settings, previous=first.output, output=result.output)
    assert again.report == result.report


def test_a_damaged_history_is_refused(begin):
    chain, _ = begin(rows=200)
    shutil.rmtree(chain.last.output / "history/values")
    with pytest.raises(InputError, match=r"history/values/\S+ is missing"):
        chain.run()
