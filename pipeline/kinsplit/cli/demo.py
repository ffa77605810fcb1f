"""`kinsplit demo`: split a small corpus, and count leaks without any of the product's search."""

import shlex
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

import kinsplit
from kinsplit.cli import demo_corpus, progress
from kinsplit.cli.demo_corpus import DemoCorpus
from kinsplit.cli.summary import summary
from kinsplit.config import keywords
from kinsplit.config.job import Job
from kinsplit.config.settings import flag
from kinsplit.core.arrays import Mask
from kinsplit.core.errors import SettingsError

_THRESHOLD = 0.9


def leaking_rows(corpus: DemoCorpus, test: Mask, train: Mask) -> int:
    """Test rows with a near-duplicate in train, or a frame of their video, by brute force."""
    x = corpus.vectors.astype(np.float64)
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    trained = x[train]
    closest = [(part @ trained.T).max(axis=1) for part in np.array_split(x[test], 16)]
    same_video = np.isin(corpus.video[test], corpus.video[train & (corpus.video >= 0)])
    return int(np.sum((np.concatenate(closest) >= _THRESHOLD) | same_video))


def show_demo(folder: Path) -> str:
    """Write the demo corpus into a folder, split it, and return the text to print."""
    corpus = demo_corpus.make()
    try:
        demo_corpus.write(corpus, str(folder))
    except OSError as error:
        raise SettingsError(f"Cannot write to {folder}: {error.strerror}. Name another.") from None
    settings: keywords.Job = {
        "metadata": folder / "metadata",
        "embeddings": folder / "embeddings",
        "threshold": _THRESHOLD,
        "label": "species",
        "group_by": "video",
        "time": "taken_at",
        "half_width": 0.02,
        "output": folder / "split",
    }
    with progress.shown():
        report = kinsplit.run(Job(**settings))

    def members(name: str) -> Mask:
        ids = pq.read_table(folder / "split/manifest" / name, columns=["id"])["id"]
        return np.asarray(pc.is_in(corpus.table["id"], ids.combine_chunks()))

    test, train = members("test"), members("train")
    shuffled = np.random.default_rng(0).permutation(len(test))
    leaks = {
        "a random split": leaking_rows(corpus, test[shuffled], train[shuffled]),
        "this split": leaking_rows(corpus, test, train),
    }
    flags = [f"{flag(name)} {shlex.quote(str(value))}" for name, value in settings.items()]
    lines = [" ".join(flags[first:end]) for first, end in ((0, 2), (2, 6), (6, None))]
    command = "The command to adapt to your corpus:\n  kinsplit run " + " \\\n      ".join(lines)
    title = "Test rows with a near-duplicate or a frame of their video in train, by brute force:"
    counts = (f"  {name:<15}{count:>6,} of {test.sum():,}" for name, count in leaks.items())
    return "\n".join([summary(report), "", title, *counts, "", command])
