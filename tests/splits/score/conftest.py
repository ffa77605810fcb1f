import itertools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests import corpora


@pytest.fixture
def corpus(tmp_path):
    rng, video = np.random.default_rng(0), np.arange(1500) // 5
    label = rng.choice(["cat", "dog", "eel"], 300, p=[0.3, 0.6, 0.1])[video]
    site = corpora.sometimes(rng, np.arange(300) % 50, 0.9).take(video)
    return corpora.write(
        tmp_path / "corpus", video=video, label=label, site=site, age=rng.exponential(9, 1500)
    )


@pytest.fixture
def table(tmp_path):
    """Writes columns for every id, or for the given ones, and returns the path."""
    numbers = itertools.count()

    def write(**columns):
        path, rows = tmp_path / f"table{next(numbers)}.parquet", len(next(iter(columns.values())))
        pq.write_table(pa.table({"id": np.arange(rows)} | columns), path)
        return path

    return write


@pytest.fixture
def guesses(corpus):
    """Predictions whose errors come by video."""

    def make(seed):
        rng = np.random.default_rng(seed)
        is_wrong = rng.random(1500) < rng.beta(0.5, 1.5, 300)[corpus.column("video")]
        return np.where(is_wrong, "eel", corpus.column("label"))

    return make
