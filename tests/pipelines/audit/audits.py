"""Splits made at random, and their leaks by brute force."""

import numpy as np
import pyarrow as pa

from kinsplit.config.inspections import Audit
from kinsplit.config.tuning import Tuning
from kinsplit.pipelines import inspecting
from tests import corpora, reference

NAMES = np.array(["train", "validation", "test", "excluded"])


def audit(client, corpus, tuning=None, **settings):
    settings = (
        corpus.settings | ({} if "splits" in settings else {"split_column": "set"}) | settings
    )
    return inspecting.audit(Audit(**settings), client, tuning or Tuning())


def at_random(folder, seed, rows=1600, shares=(0.6, 0.1, 0.15, 0.15)):
    corpus = corpora.messy(folder, seed, rows)
    split = np.random.default_rng(seed).choice(4, rows, p=shares)
    columns = dict(zip(corpus.table.column_names, corpus.table.columns, strict=True))
    for old in folder.glob("*/part-*"):
        old.unlink()
    return corpora.write(folder, corpus.vectors, **columns, set=pa.array(NAMES[split])), split


def ties(corpus, keys, known=()):
    """Square masks of the pairs and of the shared keys, and each row's group."""
    paired = reference.cosines(corpus.vectors, corpus.vectors) >= 0.9 - 1e-12
    for a, b in known:
        paired[a, b] = paired[b, a] = True
    np.fill_diagonal(paired, False)
    keyed = np.zeros_like(paired)
    for key in keys:
        head = np.full(len(paired), -1)
        for first, row in reference.key_edges(corpus.table, key):
            head[row] = first
        keyed |= (head[:, None] == head) & (head >= 0)
    return (
        paired,
        keyed,
        reference.components(len(paired), zip(*np.nonzero(paired | keyed), strict=True)),
    )


def leaks(split, paired, keyed, group, times=None):
    """For each way, a mask of the rows that leak so."""
    earlier = (split[None] < split[:, None]) & np.isin(split, (1, 2))[:, None]
    by_pair, by_key = (paired & earlier).any(axis=1), (keyed & earlier).any(axis=1)
    by_chain = ((group[:, None] == group) & earlier).any(axis=1) & ~by_pair & ~by_key
    by_time = np.zeros(len(split), bool)
    if times is not None:
        by_time = ((times[:, None] <= times) & earlier).any(axis=1)
    return {"by_pair": by_pair, "by_key": by_key, "by_chain": by_chain, "by_time": by_time}
