"""How often the 95% interval of an accuracy holds the truth, in simulation."""

import numpy as np

from kinsplit.splits.score import intervals

#: The rows of a group, and the correlation of their errors.
KINDS = [(1, 0), (10, 0), (10, 0.1), (10, 0.3), (10, 0.6), (10, 1)]
ACCURACIES = [(0.6, 0.7, 0.8, 0.9), (0.95, 0.97, 0.99, 0.999)]


def covered(groups, rows, correlation, accuracy, trials=6000):
    """Each trial is a stratum. Groups are about `rows` large, and their accuracies are beta."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(rows - rows // 4, rows + rows // 4 + 1, trials * groups)
    accuracies = np.full(len(sizes), accuracy)
    if correlation:
        shape = max(1 / correlation - 1, 1e-3)
        accuracies = rng.beta(accuracy * shape, (1 - accuracy) * shape, len(sizes))
    unit = np.repeat(np.arange(len(sizes)), sizes)
    x = (rng.random(len(unit)) < accuracies[unit]) * 1.0
    found = intervals.estimates(
        x, np.ones(len(x)), unit % groups, unit // groups, 0.95, is_share=True
    )
    low, high = np.array([one.interval for one in found]).T
    assert (low < high).all()
    return np.mean((low <= accuracy) & (accuracy <= high))
