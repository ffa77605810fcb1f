"""A series on a corpus that grows, loses training rows and gets edited copies of them back."""

import shutil
from typing import NamedTuple

import numpy as np

import kinsplit
from tests import corpora, reference
from tests.bench import process

WEEKS, THRESHOLD = 4, 0.9


class Week(NamedTuple):
    rows: int
    seconds: float
    #: Of every id that the series has had.
    history_bytes_per_row: float
    deleted_codes: int
    suspects: int
    #: By brute force: the rows that have come since and pair with a deleted training row, and the
    #: held-out rows that pair with any row that has ever trained.
    copies: int
    leaks: int
    held_out: int


def _paired(left, right):
    parts = (left[start : start + 500] for start in range(0, len(left) if len(right) else 0, 500))
    return sum(int((reference.cosines(x, right) >= THRESHOLD).any(axis=1).sum()) for x in parts)


def run(folder, root):
    flags = ["--metadata", folder / "metadata", "--embeddings", folder / "embeddings"]
    flags += ["--threshold", THRESHOLD, "--series", root, "--workers", 2]
    return process.watch(root.with_name("log"), "run", *flags).seconds, kinsplit.open(root).report


def weeks(folder, originals):
    """Each week adds an eighth of the vectors and deletes 5% of train and of the held-out sets.

    The training rows that went a week earlier return under new ids, at a cosine of 0.9 to 1. Also
    returns the seconds of one more run, on the unchanged corpus.
    """
    shutil.rmtree(folder, ignore_errors=True)
    rng, root, eighth = np.random.default_rng(0), folder / "splits", len(originals) // 8
    originals = originals[rng.permutation(len(originals))]
    vectors, found = originals[: 4 * eighth], []
    is_present, has_trained, returning = np.ones(len(vectors), bool), np.zeros(0, bool), []
    for week in range(WEEKS):
        if week:
            gone = is_present & (rng.random(len(vectors)) < 0.05)
            copies = corpora.turned(rng, vectors[returning], rng.uniform(0.9, 1, len(returning)))
            added = np.concatenate([originals[(4 + week) * eighth :][:eighth], copies])
            is_present = np.append(is_present & ~gone, np.ones(len(added), bool))
            vectors = np.concatenate([vectors, added.astype(vectors.dtype)])
            returning = np.flatnonzero(gone & has_trained)
        new_from = len(has_trained) if week else len(vectors)
        has_trained = np.pad(has_trained, (0, len(vectors) - len(has_trained)))
        corpora.write(folder / "corpus", vectors[is_present], id=np.flatnonzero(is_present))
        seconds, report = run(folder / "corpus", root)
        manifest = reference.read_manifest(report.output)
        ids, split = manifest["id"].to_numpy(), manifest["split"].to_numpy()
        has_trained[ids[split == "train"]] = True
        held = vectors[ids[np.isin(split, ("validation", "test"))]]
        files = (root / report.output / "history").rglob("*.*")
        chain = report.previous
        found.append(
            Week(
                len(ids),
                seconds,
                sum(path.stat().st_size for path in files) / len(vectors),
                *((chain.deleted_codes, chain.suspect_rows) if chain else (0, 0)),
                _paired(vectors[new_from:], vectors[has_trained & ~is_present]),
                _paired(held, vectors[has_trained]),
                len(held),
            )
        )
    return found, run(folder / "corpus", root)[0]
