"""Random mixes of the ways to assign rows, each continued through a random history."""

import numpy as np
import pytest

from tests.features.history import test_histories as histories
from tests.features.history.chains import HELD, Chain, World, row_of
from tests.reference import KEPT

pytestmark = pytest.mark.slow
LISTS = {"derive": ["tags=[label, right(id, 1)]"], "stratify_by": ["tags"]}
NUMBERS = {"derive": ["x=sqrt(id[4:]::int)"], "stratify_by": ["x", "label"]}
CUT = {"giant_groups": "cut", "max_group_rows": 3}
FOLDS = {"folds": 3, "validation_size": None}
FIXED = {"test_where": "id LIKE '%77' OR id LIKE '%3_3'", "test_size": None}
EVENTS = [e for e in histories.EVENTS if e not in (histories.bridge, histories.reshard)]


def mix(seed):
    rng = np.random.default_rng(seed)
    settings = [CUT, FOLDS, CUT | FIXED, FOLDS | FIXED][seed % 4].copy()
    for choices in ([{}, LISTS, NUMBERS], [{}, {"min_per_class": 8}]):
        settings |= choices[rng.integers(len(choices))]
    if rng.random() < 0.5:
        settings["train_only"] = "id LIKE '%5'"
    if seed % 8 < 2:
        settings |= {"time": "taken", "gap": "1d"}
    return settings


class Mixed(Chain):
    """Held to the rules that no way of assigning changes."""

    def _check_groups(self, result, rows, now):
        splits = np.array([min(map(KEPT.index, self.been.get(r) or ["test"])) for r in rows])
        held = np.select([result.rows(name) for name in HELD], [1, 2], 0)
        a, b = result.edges.T
        assert (held[a] <= splits[b]).all()
        assert (held[b] <= splits[a]).all()
        if result.job.train_only:
            assert not any(held[n] for n, row in enumerate(rows) if row % 10 == 5)

    def _check_report(self, result, now):
        previous = result.report.previous
        for name in KEPT:
            before, after = set(self.rows(name)), {row for row in now if now[row] == name}
            change = previous.changes[name]
            assert (change.kept, change.added) == (len(before & after), len(after - before))
        assert all(self.reason(row_of(b.retired)) == "bridge" for b in previous.bridges)

    def _note(self, result, now):
        retired = self.retired.copy()
        super()._note(result, now)
        # A row that its past bars from a fixed set was never in one.
        self.retired = retired | self.retired & self.members.keys()


@pytest.mark.parametrize("seed", range(6))
def test_a_mix_keeps_the_promises_through_a_history(split, tmp_path, seed):
    world = World(tmp_path, seed, 700)
    chain = Mixed(split, world, histories.ROUGH, max_excluded_share=1, **mix(seed))
    chain.run()
    for _ in range(3):
        for event in world.rng.permutation(EVENTS)[:3]:
            event(chain, world)
        world.add_bridge(*(world.some(1, chain.rows(name))[0] for name in ("train", "test")))
        chain.run(is_shuffled=True)
    assert all(chain.rows(name) for name in ("train", "test"))
