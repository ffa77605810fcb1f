"""Vectors that are paired with the wrong rows."""

import numpy as np
import pytest

from kinsplit import InputError
from kinsplit.stages.ingest import row_order
from tests import corpora

SHARD_ROWS = 300


def by_value(rng, values):
    """Vectors that are alike where the values are equal, but are no pairs."""
    centres = corpora.unrelated(rng, values.max() + 1)
    return (centres[values] + corpora.unrelated(rng, len(values))).astype(np.float32)


def swap(folder, first, second):
    a, b = (folder / f"embeddings/part-{n}.npy" for n in (first, second))
    data = a.read_bytes()
    a.write_bytes(b.read_bytes())
    b.write_bytes(data)


@pytest.mark.parametrize("setting", ["label", "group_by"])
def test_swapped_shards_are_named(split, tmp_path, setting):
    rng, rows = np.random.default_rng(0), 5 * SHARD_ROWS
    # The frames of videos lie in runs, so that even wrong vectors are alike within one.
    values = rng.integers(5, size=rows) if setting == "label" else np.cumsum(rng.random(rows) < 0.2)
    corpus = corpora.write(tmp_path, by_value(rng, values), shards=5, value=values)
    report = split(corpus, **{setting: "value"}).report
    assert "agree with them in 5 of 5 shards." in report.guarantee.statement
    swap(tmp_path, 1, 3)
    with pytest.raises(InputError, match="in 3 of 5 shards") as refusal:
        split(corpus, **{setting: "value"}, independent=True)
    named = [n for n in range(5) if f"part-{n}.parquet and " in str(refusal.value)]
    assert named == [1, 3]
    report = split(corpus, **{setting: "value"}, trust_row_order=True).report
    assert "in 3 of 5 shards, and disagree in 2." in report.guarantee.statement


def test_random_labels_confirm_nothing_and_refuse_nothing(split, tmp_path):
    rng = np.random.default_rng(0)
    # One direction decides the similarities, so that chance agreement has its longest tail.
    vectors = by_value(rng, rng.integers(2, size=6000))
    corpus = corpora.write(tmp_path, vectors, shards=100, label=rng.integers(2, size=6000))
    result = split(corpus, label="label")
    report = result.report
    assert "leaks, if the vectors are in" in (result.output / "report.html").read_text()
    assert (report.inputs.row_order.agreeing, report.inputs.row_order.disagreeing) == (0, [])
    assert "the pairing could not be confirmed" in report.guarantee.statement


def test_shards_that_say_too_little_do_not_disagree(split, tmp_path):
    rng = np.random.default_rng(0)
    mixed = rng.integers(5, size=SHARD_ROWS)
    # One class, then two that look the same and are sorted, then no label.
    label = np.concatenate([mixed, np.repeat([0, 0, 5, 6, -1, -1], SHARD_ROWS // 2)])
    vectors = by_value(rng, label.clip(0, 5))
    vectors[:9] = np.nan
    corpus = corpora.write(tmp_path, vectors, shards=4, label=label)
    order = split(corpus, label="label", missing="-1").report.inputs.row_order
    assert (order.shards, order.agreeing, order.disagreeing) == (4, 1, [])


@pytest.mark.parametrize("likeness", [lambda rng: 0.3, lambda rng: 3 * rng.random(60) ** 6])
def test_weak_or_uneven_agreement_in_many_shards_refuses_none(likeness):
    """As in a scrape, where one site's pictures are all alike and another's are not."""
    rng, found = np.random.default_rng(0), []
    for shard in range(600):
        site = rng.choice(60, 128, p=(weights := rng.random(60) ** 8) / weights.sum())
        centres = corpora.unrelated(rng, 60) * np.reshape(likeness(rng), (-1, 1))
        spectrum = np.fft.rfft(row_order._similarities(centres[site] + corpora.unrelated(rng, 128)))
        if evidence := row_order._evidence(spectrum, site + 1, 1e-4 / 600, is_key=True):
            found.append(row_order._Evidence(shard, 0, *evidence))
    agreeing, disagreeing = row_order._classify_shards(found)
    assert 0 < len(agreeing) < len(found)
    assert not disagreeing
