"""A benchmark corpus in other layouts: what is written beside it, and the flags that read that."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def _copy(corpus, query, path):
    source = f"read_parquet('{corpus}/metadata/*')"
    duckdb.sql(f"COPY ({query.format(source)}) TO '{path}'")


def write_csv(corpus, folder):
    _copy(corpus, "FROM {}", folder / "all.csv.gz")


def write_json_lines(corpus, folder):
    _copy(corpus, "FROM {}", folder / "all.jsonl")


def write_side_table(corpus, folder):
    _copy(corpus, "SELECT id, label AS class FROM {} ORDER BY hash(id)", folder / "all.parquet")


def _shards(corpus):
    for path in sorted((corpus / "metadata").iterdir()):
        yield path.stem, pq.read_table(path), np.load(corpus / f"embeddings/{path.stem}.npy")


def write_npz(corpus, folder):
    for stem, _, vectors in _shards(corpus):
        np.savez_compressed(folder / stem, vector=vectors)


def write_apart(corpus, folder):
    """Three files, each with a random third of every shard."""
    rng, writers = np.random.default_rng(0), {}
    for _, table, vectors in _shards(corpus):
        for n, rows in enumerate(np.array_split(rng.permutation(len(table)), 3)):
            lists = pa.FixedSizeListArray.from_arrays(vectors[rows].ravel(), vectors.shape[1])
            shard = pa.table({"id": table["id"].take(rows), "vector": lists})
            if n not in writers:
                path = folder / f"{n}.parquet"
                writers[n] = pq.ParquetWriter(path, shard.schema, use_dictionary=False)
            writers[n].write_table(shard)
    for writer in writers.values():
        writer.close()


_VECTORS = {"--embeddings": "{}", "--embedding-column": "vector"}
LAYOUTS = {
    "csv": (write_csv, {"--metadata": "{}"}),
    "json-lines": (write_json_lines, {"--metadata": "{}"}),
    "side-table": (write_side_table, {"--join": "{}", "--join-on": "id", "--label": "class"}),
    "npz": (write_npz, _VECTORS),
    "apart": (write_apart, _VECTORS),
}
