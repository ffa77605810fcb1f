"""The other commands, each on a corpus and the split that was just made of it."""

import shutil

import pyarrow.parquet as pq

from tests.bench import process


def runs(corpus, dimensions, repeats):
    """Each command's runs. `explain` gets two rows of the largest group."""
    split, other = corpus.with_suffix(".split"), corpus.with_suffix(".other")
    cluster = ["--workers", 2, "--worker-memory", "2GiB"]
    flags = ["--metadata", corpus / "metadata", "--label", "label", "--group-by", "album", *cluster]
    flags += ["--embeddings", corpus / "embeddings", "--threshold", 0.9] * bool(dimensions)
    found = {}
    for _ in range(repeats):
        found.setdefault("run", []).append(made := process.run(split, *flags))
        guesses = corpus.with_suffix(".parquet")
        labels = pq.read_table(corpus / "metadata", columns=["id", "label"])
        pq.write_table(labels.rename_columns(["id", "prediction"]), guesses)
        shutil.rmtree(f"{split}.ledger", ignore_errors=True)
        commands = {
            "audit": ["audit", split, *cluster, "--output", other, "--max-unchecked-share", "1"],
            "calibrate": ["calibrate", *flags, "--output", other] * bool(dimensions),
            "explain": [
                "explain",
                split,
                *(r.id for r in made.report.examples.groups[0].members[:2]),
            ],
            "score": ["score", split, "--predictions", guesses],
            "stats": ["stats", split, "--columns", "label", *["--pca", 64] * bool(dimensions)],
            "export": ["export", split, other],
        }
        for name, words in commands.items():
            if words:
                found.setdefault(name, []).append(process.watch(other, *words))
    return found
