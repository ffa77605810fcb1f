"""A small made-up corpus of photographs, reposted copies and videos."""

import io
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from kinsplit.core.arrays import Array, Floats
from kinsplit.core.errors import OutputTakenError
from kinsplit.storage import store

_PHOTOS, _COPIES, _VIDEOS, _FRAMES = 18_000, 6_000, 1_000, 6
_DIMENSIONS, _SHARDS = 96, 4
_SPECIES = {"deer": 0.35, "fox": 0.25, "boar": 0.2, "badger": 0.15, "lynx": 0.05}
_DAY_S = 86_400


class DemoCorpus(NamedTuple):
    table: pa.Table
    vectors: Array
    #: Each row's video, or -1.
    video: Array


def _unit(x: Floats) -> Floats:
    result: Floats = x / np.linalg.norm(x, axis=1, keepdims=True)
    return result


def make() -> DemoCorpus:
    """Return the demo corpus, which is the same every time."""
    rng = np.random.default_rng(0)

    def noise(rows: int) -> Floats:
        return _unit(rng.standard_normal((rows, _DIMENSIONS)) / np.sqrt(np.arange(_DIMENSIONS) + 8))

    scenes = _PHOTOS + _VIDEOS
    species = rng.choice(len(_SPECIES), scenes, p=list(_SPECIES.values()))
    looks = _unit(0.6 * noise(len(_SPECIES))[species] + noise(scenes))
    taken = rng.integers(730 * _DAY_S, size=scenes)

    # Every row shows a scene: as it is, edited and posted hours later, or as a video's frame.
    frames = np.repeat(np.arange(_PHOTOS, scenes), _FRAMES)
    scene = np.concatenate([np.arange(_PHOTOS), rng.integers(_PHOTOS, size=_COPIES), frames])
    change = np.concatenate(
        [np.zeros(_PHOTOS), rng.uniform(0, 0.4, _COPIES), rng.uniform(0.2, 0.6, len(frames))]
    )
    delay = np.concatenate(
        [np.zeros(_PHOTOS), rng.exponential(_DAY_S, _COPIES), np.arange(len(frames)) % _FRAMES]
    )
    order = rng.permutation(len(scene))
    scene, change, delay = scene[order], change[order], delay[order]
    video = np.maximum(scene - _PHOTOS, -1)
    seconds = (taken[scene] + delay).astype("timedelta64[s]")
    table = pa.table(
        {
            "id": np.char.mod("img%05d", np.arange(len(scene))),
            "species": pa.array(list(_SPECIES)).take(species[scene]),
            "video": pa.array(np.char.mod("clip%04d", video), mask=video < 0),
            "taken_at": np.datetime64("2023-01-01T00:00:00") + seconds,
        }
    )
    vectors = looks[scene] + change[:, None] * noise(len(scene))
    return DemoCorpus(table, vectors.astype(np.float16), video)


def predictions(corpus: DemoCorpus) -> bytes:
    """Return a made-up model's predictions as CSV. It guesses for all of a video or for none."""
    rng, rows = np.random.default_rng(1), len(corpus.video)
    random_keys = np.where(corpus.video < 0, rng.random(rows), rng.random(_VIDEOS)[corpus.video])
    guesses = np.where(random_keys < 0.15, "deer", corpus.table["species"].to_numpy())
    sink = io.BytesIO()
    pyarrow.csv.write_csv(pa.table({"id": corpus.table["id"], "prediction": guesses}), sink)
    return sink.getvalue()


def write(corpus: DemoCorpus, folder: str) -> None:
    """Write the shards and predictions. Raises `OutputTakenError` rather than replace a file."""
    for number, rows in enumerate(np.array_split(np.arange(len(corpus.table)), _SHARDS)):
        metadata, embeddings = io.BytesIO(), io.BytesIO()
        pq.write_table(corpus.table.take(rows), metadata)
        np.save(embeddings, corpus.vectors[rows])
        _create(f"{folder}/metadata/part-{number}.parquet", metadata.getvalue())
        _create(f"{folder}/embeddings/part-{number}.npy", embeddings.getvalue())
    _create(f"{folder}/predictions.csv", predictions(corpus))


def _create(url: str, data: bytes) -> None:
    if store.create(url, data) != data:
        raise OutputTakenError(f"{url} is not the demo's. Name a new folder.")
