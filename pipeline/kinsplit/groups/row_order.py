"""The pairing stage: whether vectors that are paired with rows by position are those rows' own.

If they are, rows with one label or key value have more similar vectors than other rows. That is
measured in a window of each shard, and held against every circular shift of the values along the
vectors. A shift is a wrong pairing that keeps the runs of a sorted shard, which a shuffle does not.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import fft
from scipy.special import chdtri

from kinsplit.arrays import Array, Singles
from kinsplit.errors import InputError
from kinsplit.groups.members import Source
from kinsplit.kernel import rounding
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.keys import KEYED
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.vectors import Vectors
from kinsplit.report import RowOrder
from kinsplit.runtime import exchange
from kinsplit.runtime.tasks import Stage, Task

#: A window costs the square of its rows, so many shards get small ones.
_WINDOW_ROWS, _ALL_WINDOWS_ROWS = (128, 1024), 3072
#: A shard needs this many rows, equal pairs that a shift parts, and changes of value to disagree.
_LEAST_ROWS, _LEAST_PAIRS, _LEAST_CHANGES = 32, 8, 16
#: The chance that values which say nothing of the vectors agree in any shard.
_FALSE_AGREEMENT = 1e-4
#: A shard disagrees if its effect, plus so many standard errors, is below this part of the usual
#: one, and below the least effects of all but this share of the agreeing shards.
_ERRORS, _WEAKEST_EFFECT, _WEAKEST_SHARE = 3, 0.5, 0.05
#: A key disagrees only with about so many values. One alone may be a placeholder.
_LEAST_KEY_FREEDOM = 4
_NAMED_SHARDS = 10
#: The standard normal's 90th percentile.
_Z_90 = 1.2816


class _Evidence(NamedTuple):
    """What one class column or key shows in one shard."""

    shard: int
    signal: int
    #: How much more similar equal values' vectors are, in standard deviations, and its error.
    effect: float
    error: float
    #: The least effect that chance leaves, however many shards are tried. Above zero, it agrees.
    least_effect: float
    #: Whether the values change often, and yet fit no better than many of their shifts.
    is_like_a_shift: bool


def window_rows(shards: int) -> int:
    return int(np.clip(_ALL_WINDOWS_ROWS / np.sqrt(shards) // 64 * 64, *_WINDOW_ROWS))


def check(
    stage: Stage, corpus: Corpus, files: Sequence[RowFiles], vectors: Sequence[Vectors]
) -> RowOrder:
    signals = len(corpus.recipe.classes) + len(corpus.recipe.keys)
    chance = _FALSE_AGREEMENT / (len(corpus.shards) * max(1, signals))
    jobs = [
        (Source(corpus.blocks[n], files[n], [], timed=False), vectors[n], windows, chance)
        for n, windows in _windows(corpus).items()
    ]
    found: list[_Evidence] = exchange.flatten(stage.map("weigh", _weigh, jobs * bool(signals)))
    agreeing, disagreeing = _judged(found)
    names = [corpus.shards[shard].name for shard in sorted(disagreeing)]
    return RowOrder(shards=len(corpus.shards), agreeing=len(agreeing), disagreeing=names)


def _judged(found: Sequence[_Evidence]) -> tuple[set[int], set[int]]:
    """The shards that agree, and those that disagree.

    Where effects vary down to nothing, as in a scrape, some shards have none although they are
    right. So a shard disagrees only if it is clearly below even the weakest that agree.
    """
    significant = [evidence for evidence in found if evidence.least_effect > 0]
    limits = {}
    for signal in {evidence.signal for evidence in significant}:
        effects, least = zip(
            *((e.effect, e.least_effect) for e in significant if e.signal == signal), strict=True
        )
        limits[signal] = min(
            _WEAKEST_EFFECT * np.median(effects), np.quantile(least, _WEAKEST_SHARE)
        )
    agreeing = {evidence.shard for evidence in significant}
    disagreeing = {
        evidence.shard
        for evidence in found
        if evidence.is_like_a_shift
        and evidence.effect + _ERRORS * evidence.error < limits.get(evidence.signal, -np.inf)
    }
    return agreeing, disagreeing - agreeing


def refuse_disagreement(corpus: Corpus, order: RowOrder) -> None:
    if not order.disagreeing:
        return
    assert corpus.embeddings
    names = (shard.name for shard in corpus.shards)
    partners = dict(zip(names, corpus.embeddings.matrices, strict=True))
    listed = [f"{name} and {partners[name].url}" for name in order.disagreeing[:_NAMED_SHARDS]]
    if more := order.disagreeing[_NAMED_SHARDS:]:
        listed.append(f"and {len(more):,} more")
    raise InputError(
        "\n  ".join(
            [
                f"Labels or keys agree with the vectors in {order.agreeing:,} of {order.shards:,} "
                "shards, but not in these, which seem to be paired wrongly:",
                *listed,
            ]
        )
        + "\nVectors are paired with rows by the files' numbers and by position. Check that both "
        "were written in one order: by the alphabet, 10 comes before 2. If they are right, pass "
        "--trust-row-order."
    )


def _windows(corpus: Corpus) -> dict[int, list[tuple[int, int, int]]]:
    """By block: a shard's number, and the block's rows that are its window.

    That is the end of its longest piece, where a row that was dropped has shifted the most.
    """
    longest: dict[str, tuple[int, int, int]] = {}
    for block in corpus.blocks:
        stop = 0
        for piece in block.pieces:
            stop += (rows := piece.stop - piece.start)
            longest[piece.url] = max(longest.get(piece.url, (0, 0, 0)), (rows, block.number, stop))
    most, windows = window_rows(len(corpus.shards)), dict[int, list[tuple[int, int, int]]]()
    for number, shard in enumerate(corpus.shards):
        rows, block_number, stop = longest[shard.url]
        if rows >= _LEAST_ROWS:
            windows.setdefault(block_number, []).append((number, stop - min(rows, most), stop))
    return windows


def _weigh(
    task: Task,
    source: Source,
    vectors: Vectors,
    windows: Sequence[tuple[int, int, int]],
    chance: float,
) -> list[_Evidence]:
    rows, keyed = source.load(), exchange.load(source.files.keys, KEYED)
    signals = [rows.label_hashes(column) for column in range(source.files.class_columns)]
    by_key = np.zeros((len(source.files.keyed_rows), len(rows.tag)), np.uint64)
    by_key[keyed["key"], keyed["position"] - source.block.start] = keyed["hash"][:, 0]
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
    """By lag and row, in standard deviations. They are clipped, so that no few copies decide."""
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
    """The last fields of `_Evidence`. A value of zero is none."""
    rows, counts = len(values), np.unique(values[values != 0], return_counts=True)[1].astype(float)
    if np.sum(counts * (counts - 1) / 2) < _LEAST_PAIRS:
        return None
    equal = fft.rfft(((values[_lagged(rows)] == values) & (values != 0)).astype(np.float32))
    # For each shift: the similarity of all pairs with equal values, and how many are still equal.
    sums, overlaps = (
        fft.irfft((equal.conj() * other).sum(axis=0, dtype=np.complex128), rows)
        for other in (spectrum, equal)
    )
    if (parted := overlaps[0] - np.median(overlaps[1:])) < _LEAST_PAIRS:
        return None
    middle, high, highest = np.quantile(sums[1:], [0.5, 0.9, 0.99])
    deviation = max((high - middle) / _Z_90, np.sqrt(parted) / 2)
    # With few classes the sums have a long tail: at worst, that of a chi-squared variable.
    pairs = counts * (counts - 1)
    freedom = max(1, pairs.sum() ** 2 / np.sum(pairs**2) - 1)
    median, tenth, rare = chdtri(freedom, [0.5, 0.1, chance])
    effect, error = float((sums[0] - middle) / parted), float(deviation / parted)
    least_effect = effect - error * _Z_90 * float((rare - median) / (tenth - median))
    is_varied = np.sum(values[1:] != values[:-1]) >= _LEAST_CHANGES
    is_varied &= not is_key or freedom >= _LEAST_KEY_FREEDOM
    return effect, error, least_effect, bool(is_varied and sums[0] < highest)
