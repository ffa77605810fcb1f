"""Random histories, each run of which is held against brute force and all earlier runs."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

from kinsplit.config.tuning import Tuning
from tests import corpora
from tests.features.history.chains import HELD, Chain, World

pytestmark = pytest.mark.slow
#: Several blocks and a poor search, so that the seal and the reuse of old work both matter.
ROUGH = Tuning(
    partition_rows=250, exact_rows=0, cell_rows=12, max_cells_per_row=1, code_file_rows=100
)


def held_rows(chain):
    return [row for name in HELD for row in chain.rows(name)]


def add(chain, world):
    world.add_unrelated(int(world.rng.integers(5, 30)))
    world.add_copies(world.some(3) + world.some(2, held_rows(chain)), world.rng.uniform(0.88, 1, 5))


def delete(chain, world):
    world.set_present(world.some(6) + world.some(4, held_rows(chain)), False)


def reupload(chain, world):
    """Training images go, and they and others that went earlier come back under new ids."""
    world.set_present(world.some(20, chain.rows("train")) + world.some(6, held_rows(chain)), False)
    gone = world.some(24, np.flatnonzero(np.logical_not(world.present)))
    world.add_copies(
        gone, np.where(np.arange(len(gone)) % 2, 1, world.rng.uniform(0.9, 1, len(gone)))
    )
    world.add_unrelated(4)


def restore(chain, world):
    world.set_present(world.some(8, np.flatnonzero(np.logical_not(world.present))), True)


def reshard(chain, world):
    world.shards = int(world.rng.integers(1, 7))


def bridge(chain, world):
    for splits in ("train", "test"), ("validation", "test"), ("validation", "train"):
        world.add_bridge(*(world.some(1, chain.rows(name))[0] for name in splits))


def relabel(chain, world):
    for row in world.some(5) + world.some(3, held_rows(chain)):
        world.columns["label"][row] = world.rng.choice(["a", "b", "d", None])


def change_threshold(chain, world):
    chain.settings["threshold"] = float(world.rng.choice([0.87, 0.9, 0.94]))


def change_vectors(chain, world):
    rows = world.some(2) + world.some(2, held_rows(chain))
    world.vectors[rows] = corpora.turned(world.rng, world.vectors[world.some(4)], 0.96)


def change_albums(chain, world):
    albums = [None, *world.columns["album"]]
    for row in world.some(3) + world.some(2, held_rows(chain)):
        world.columns["album"][row] = world.rng.choice([None, world.rng.choice(albums)])
    if world.rng.random() < 0.3:
        chain.settings["group_by"] = [] if chain.settings["group_by"] else ["album"]
        chain.settings["dropped_key"] = [] if chain.settings["group_by"] else ["album"]


def change_known_pairs(chain, world):
    world.known = [*world.known[1:], world.some(2), world.some(2, held_rows(chain))]


EVENTS = [add, delete, restore, reshard, bridge, relabel, change_threshold]
EVENTS += [change_vectors, change_albums, change_known_pairs, reupload, reupload]


def play(split, client, folder, seed, runs, is_timed=False):
    world, seen = World(folder, seed), Counter()
    settings = {"series": folder / "splits", "max_excluded_share": 1}
    chain = Chain(split, world, ROUGH, **settings, time="taken" if is_timed else None)
    chain.run()
    events = np.concatenate([world.rng.permutation(EVENTS) for _ in range(runs)])
    for turn in range(runs):
        of_turn = events[3 * turn :][:3]
        for event in of_turn:
            event(chain, world)
        if is_rolling := is_timed and turn % 3 == 1:
            world.add_unrelated(60)
        run = partial(chain.race, client) if turn % 3 == 2 else chain.run
        report = run(reshard in of_turn, roll_forward=is_rolling).report
        seen.update(suspects=report.previous.suspect_rows)
        seen.update(report.excluded)
        seen.update(near="near" in report.timings, added=report.previous.changes["test"].added)
    return seen


@pytest.mark.parametrize("seed", range(2))
def test_a_random_history_keeps_every_rule(split, client, tmp_path, seed):
    seen = play(split, client, tmp_path, seed, runs=8)
    assert all(seen[name] for name in ("bridge", "surplus", "near", "added", "suspects"))


def test_a_random_history_with_time_keeps_every_rule(split, client, tmp_path):
    seen = play(split, client, tmp_path, 2, runs=8, is_timed=True)
    assert all(seen[name] for name in ("outside_window", "added", "suspects"))
