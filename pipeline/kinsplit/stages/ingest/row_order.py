"""The pairing stage: check that vectors which are paired with rows by position belong to them.

If they do, rows with one label or key value have more similar vectors than other rows. That is
measured in a window of each shard, and tested against every circular shift of the values along the
vectors. A shift is a wrong pairing that preserves the runs of a sorted shard, which a random
permutation does not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import fft
from scipy.special import chdtri

from kinsplit.core.arrays import Array, Singles, flatten
from kinsplit.core.errors import InputError
from kinsplit.engine import Executor, Task, stage
from kinsplit.kernel import rounding
from kinsplit.results.report import RowOrder
from kinsplit.stages.cost_model import CostModel
from kinsplit.stages.members import RowSource
from kinsplit.tables.corpus import Corpus
from kinsplit.tables.vectors import Vectors

#: A window costs the square of its rows, so many shards get small ones.
_WINDOW_ROWS, _ALL_WINDOWS_ROWS = (128, 1024), 3072
#: A shard needs this many rows, equal pairs that a shift breaks, and value changes to disagree.
_MIN_ROWS, _MIN_PAIRS, _MIN_CHANGES = 32, 8, 16
#: The chance that values which say nothing of the vectors agree in any shard.
_FALSE_AGREEMENT = 1e-4
#: A shard disagrees if its effect, plus so many standard errors, is below this part of the usual
#: one, and below the `min_effect` of all but this share of the agreeing shards.
_ERRORS, _WEAKEST_EFFECT, _WEAKEST_SHARE = 3, 0.5, 0.05
#: A key disagrees only with about so many values. One alone may be a placeholder.
_MIN_KEY_FREEDOM = 4
_NAMED_SHARDS = 10
_WINDOW_S = 0.01
#: The standard normal's 90th percentile.
_Z_90 = 1.2816


class _Evidence(NamedTuple):
    """What one class column or key shows in one shard."""

    shard: int
    signal: int
    #: How much more similar equal values' vectors are, in standard deviations, and its error.
    effect: float
    error: float
    #: The effect's lower confidence bound, corrected for the number of tests. Above 0, it agrees.
    min_effect: float
    #: Whether the values change often, and yet fit no better than many of their shifts.
    is_like_a_shift: bool


def _window_rows(shards: int) -> int:
    return int(np.clip(_ALL_WINDOWS_ROWS / np.sqrt(shards) // 64 * 64, *_WINDOW_ROWS))


def _estimate(model: CostModel) -> None:
    if model.key_values or model.job.class_columns:
        shards = len(model.corpus.shards)
        share = min(1, shards * _window_rows(shards) / model.rows)
        step = model.add("pairing/weigh", min(shards, model.partitions), 0, 2, shards * _WINDOW_S)
        step.reads_input(shards, share * model.vector_bytes)


@stage("pairing", _estimate)
def check_row_order(
    executor: Executor, corpus: Corpus, sources: Sequence[RowSource], vectors: Sequence[Vectors]
) -> RowOrder:
    """Count the shards whose labels or keys agree with their vectors, and name those that do not.

    A shard with too little evidence is in neither set.
    """
    signals = len(corpus.bindings.classes) + len(corpus.bindings.keys)
    chance = _FALSE_AGREEMENT / (len(corpus.shards) * max(1, signals))
    windows = _windows(corpus) if signals else {}
    jobs = [(sources[n], vectors[n], rows, chance) for n, rows in windows.items()]
    agreeing, disagreeing = _classify_shards(flatten(executor.map("weigh", _measure, jobs)))
    names = [corpus.shards[shard].name for shard in sorted(disagreeing)]
    return RowOrder(shards=len(corpus.shards), agreeing=len(agreeing), disagreeing=names)


def _classify_shards(found: Sequence[_Evidence]) -> tuple[set[int], set[int]]:
    """The shards that agree, and those that disagree.

    Where effects vary down to nothing, as in a scrape, some shards have none although they are
    right. So a shard disagrees only if it is clearly below even the weakest that agree.
    """
    significant = [evidence for evidence in found if evidence.min_effect > 0]
    limits = {}
    for signal in {evidence.signal for evidence in significant}:
        of_signal = [evidence for evidence in significant if evidence.signal == signal]
        usual = np.median([evidence.effect for evidence in of_signal])
        weakest = np.quantile([evidence.min_effect for evidence in of_signal], _WEAKEST_SHARE)
        limits[signal] = min(_WEAKEST_EFFECT * usual, weakest)
    agreeing = {evidence.shard for evidence in significant}
    disagreeing = {
        evidence.shard
        for evidence in found
        if evidence.is_like_a_shift
        and evidence.effect + _ERRORS * evidence.error < limits.get(evidence.signal, -np.inf)
    }
    return agreeing, disagreeing - agreeing


def refuse_disagreement(corpus: Corpus, order: RowOrder) -> None:
    """Raise `InputError` if any shard disagrees with its vectors. The message names the files."""
    if not order.disagreeing:
        return
    assert corpus.embeddings
    names = (shard.name for shard in corpus.shards)
    partners = dict(zip(names, corpus.embeddings.matrices, strict=True))
    listed = [f"{name} and {partners[name].url}" for name in order.disagreeing[:_NAMED_SHARDS]]
    if more := order.disagreeing[_NAMED_SHARDS:]:
        listed.append(f"and {len(more):,} more")
    lines = "\n  ".join(listed)
    raise InputError(
        f"Labels or keys agree with the vectors in {order.agreeing:,} of {order.shards:,} shards, "
        f"but not in these. They seem to be paired wrongly:\n  {lines}\n"
        "Vectors are paired with rows by file number and by position. Check that both were written "
        "in the same order. In alphabetical order, 10 comes before 2. If the order is right, pass "
        "--trust-row-order."
    )


def _windows(corpus: Corpus) -> dict[int, list[tuple[int, int, int]]]:
    """Return (shard number, start, stop) of each window, by partition and in that one's rows.

    A shard's window is the end of its longest part in one partition. There, a row that was dropped
    has shifted the most.
    """
    longest: dict[str, tuple[int, int, int]] = {}
    for partition in corpus.partitions:
        stop = 0
        for part in partition.parts:
            stop += (rows := part.stop - part.start)
            longest[part.url] = max(
                longest.get(part.url, (0, 0, 0)), (rows, partition.number, stop)
            )
    max_rows, windows = _window_rows(len(corpus.shards)), dict[int, list[tuple[int, int, int]]]()
    for n, shard in enumerate(corpus.shards):
        rows, partition_number, stop = longest[shard.url]
        if rows >= _MIN_ROWS:
            windows.setdefault(partition_number, []).append((n, stop - min(rows, max_rows), stop))
    return windows


def _measure(
    task: Task,
    source: RowSource,
    vectors: Vectors,
    windows: Sequence[tuple[int, int, int]],
    chance: float,
) -> list[_Evidence]:
    rows, keyed = source.load(), source.keyed()
    signals = [rows.label_hashes(column) for column in range(source.files.class_columns)]
    by_key = np.zeros((len(source.files.keyed_rows), len(rows.time)), np.uint64)
    by_key[keyed["key"], keyed["position"] - source.start] = keyed["hash"][:, 0]
    found = []
    for shard, start, stop in windows:
        spectrum = fft.rfft(_similarities(vectors.read(start, stop)))
        for signal, values in enumerate([*signals, *by_key]):
            is_key = signal >= len(signals)
            if evidence := _evidence(spectrum, values[start:stop], chance, is_key=is_key):
                found.append(_Evidence(shard, signal, *evidence))
    return found


def _lagged(rows: int) -> Array:
    """For each lag up to half the rows, the row that follows each row by it, in a circle."""
    return (np.arange(rows) + np.arange(1, (rows + 1) // 2)[:, None]) % rows


def _similarities(stored: Array) -> Singles:
    """Return the similarity of each row to the one that follows it by each lag, as (lags, rows).

    They are in standard deviations, and clipped so that a few duplicates cannot decide the test.
    """
    is_usable = rounding.usable(stored)
    vectors = np.where(is_usable[:, None], stored, 1).astype(np.float64)
    vectors /= np.abs(vectors).max(axis=1, keepdims=True)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    centre = vectors[is_usable].sum(axis=0) / max(1, is_usable.sum())
    centred = ((vectors - centre) * is_usable[:, None]).astype(np.float32)
    products = (centred @ centred.T)[np.arange(len(stored)), _lagged(len(stored))]
    similarities: Singles = np.clip(products / max(products.std(), np.float32(1e-6)), -3, 3)
    return similarities


def _evidence(
    spectrum: Array, values: Array, chance: float, *, is_key: bool
) -> tuple[float, float, float, bool] | None:
    """Return the last four fields of `_Evidence`, or None if too few rows share a value.

    `spectrum` is the Fourier transform of `_similarities`. A value of zero means that the row has
    none.
    """
    rows, counts = len(values), np.unique(values[values != 0], return_counts=True)[1].astype(float)
    if np.sum(counts * (counts - 1) / 2) < _MIN_PAIRS:
        return None
    equal = fft.rfft(((values[_lagged(rows)] == values) & (values != 0)).astype(np.float32))
    # For each shift: the similarity of all pairs with equal values, and how many are still equal.
    sums, overlaps = (
        fft.irfft((equal.conj() * other).sum(axis=0, dtype=np.complex128), rows)
        for other in (spectrum, equal)
    )
    if (broken_pairs := overlaps[0] - np.median(overlaps[1:])) < _MIN_PAIRS:
        return None
    middle, high, highest = np.quantile(sums[1:], [0.5, 0.9, 0.99])
    deviation = max((high - middle) / _Z_90, np.sqrt(broken_pairs) / 2)
    # With few classes the sums have a long tail: at worst, that of a chi-squared variable.
    pairs = counts * (counts - 1)
    freedom = max(1, pairs.sum() ** 2 / np.sum(pairs**2) - 1)
    median, tenth, rare = chdtri(freedom, [0.5, 0.1, chance])
    effect, error = float((sums[0] - middle) / broken_pairs), float(deviation / broken_pairs)
    min_effect = effect - error * _Z_90 * float((rare - median) / (tenth - median))
    is_varied = np.sum(values[1:] != values[:-1]) >= _MIN_CHANGES
    is_varied &= not is_key or freedom >= _MIN_KEY_FREEDOM
    return effect, error, min_effect, bool(is_varied and sums[0] < highest)
