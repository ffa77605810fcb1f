"""What a random split of video frames does to a score: `python examples/leaky_videos.py [SEEDS]`.

Two classifiers are trained on made-up videos and scored on three splits. The truth is their
accuracy on many new videos.
"""

import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

import kinsplit

VIDEOS, NEW_VIDEOS, FRAMES, SIDE, CLASSES = 200, 2000, 10, 16, 4
#: Against a background whose standard deviation is 1.
SHAPE, NOISE = 1.3, 0.3
BLUR_PIXELS, THRESHOLD = 0.9, 0.45
Array = NDArray[Any]


class Frames(NamedTuple):
    pixels: Array
    label: Array
    video: Array


def film(rng: np.random.Generator, videos: int) -> Frames:
    """A class's shape over a video's own background, with a pixel of shake and sensor noise."""
    y, x = np.mgrid[: SIDE + 2, : SIDE + 2] - (SIDE + 1) / 2
    radius, inside = np.hypot(x, y), np.maximum(abs(x), abs(y)) < 6
    bars = [inside & (abs(y) < 2), inside & (abs(x) < 2)]
    shapes = np.array([*bars, inside & (abs(abs(x) - abs(y)) < 1.5), abs(radius - 5) < 0.9])
    backgrounds = gaussian_filter(
        rng.standard_normal((videos, *x.shape)), (0, BLUR_PIXELS, BLUR_PIXELS), mode="wrap"
    )
    label, video = np.arange(videos) % CLASSES, np.repeat(np.arange(videos), FRAMES)
    scenes = backgrounds / backgrounds.std() + SHAPE * shapes[label]
    crops = np.lib.stride_tricks.sliding_window_view(scenes, (SIDE, SIDE), axis=(1, 2))
    pixels = crops[video, *rng.integers(3, size=(2, len(video)))].reshape(len(video), -1)
    return Frames(pixels + NOISE * rng.standard_normal(pixels.shape), label[video], video)


def nearest(points: Array, labels: Array, x: Array) -> Array:
    return labels[np.argmin((points**2).sum(axis=1) - 2 * x @ points.T, axis=1)]


def centroid(points: Array, labels: Array, x: Array) -> Array:
    means = np.array([points[labels == label].mean(axis=0) for label in range(CLASSES)])
    return nearest(means, np.arange(CLASSES), x)


MODELS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "nearest neighbour": nearest,
    "nearest centroid": centroid,
}


def splits(
    frames: Frames, seed: int, folder: Path, client: Client
) -> Iterator[tuple[str, Array, Array, Path | None]]:
    """Each split's name, its train and test rows, and its output."""
    rows = np.arange(len(frames.label))
    test, train = np.split(np.random.default_rng(seed).permutation(rows), [len(rows) // 5])
    yield "random frames", train, test, None

    metadata, vectors = folder / "frames.parquet", folder / "frames.npy"
    pq.write_table(pa.table({"id": rows, "label": frames.label, "video": frames.video}), metadata)
    np.save(vectors, frames.pixels - frames.pixels.mean(axis=0))
    ties: dict[str, dict[str, Any]] = {
        "kinsplit, video key": {"group_by": "video"},
        "kinsplit, pixels alone": {"embeddings": vectors, "threshold": THRESHOLD},
    }
    for number, (name, settings) in enumerate(ties.items()):
        output = folder / f"split-{number}"
        sizes = {"test_size": 0.2, "validation_size": 0, "test_budget": len(MODELS)}
        job = kinsplit.Job(
            metadata=metadata, label="label", seed=seed, output=output, **settings, **sizes
        )
        kinsplit.run(job, client)
        sets = (kinsplit.open(output).dataset(part).to_table(["id"]) for part in ("train", "test"))
        train, test = (table["id"].to_numpy() for table in sets)
        yield name, train, test, output


def experiment(seeds: int, client: Client) -> dict[tuple[str, str], dict[str, Array]]:
    """For each model and split, each figure for every seed."""
    found: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        frames, new = film(rng, VIDEOS), film(rng, NEW_VIDEOS)
        with tempfile.TemporaryDirectory() as folder:
            for split, train, test, output in splits(frames, seed, Path(folder), client):
                for model, predict in MODELS.items():
                    fitted, results = (
                        (frames.pixels[train], frames.label[train]),
                        found[model, split],
                    )
                    predicted = predict(*fitted, frames.pixels[test])
                    results["score"].append(score := np.mean(predicted == frames.label[test]))
                    results["truth"].append(
                        truth := np.mean(predict(*fitted, new.pixels) == new.label)
                    )
                    results["binomial"].append(np.sqrt(score * (1 - score) / len(test)))
                    results["whole"].append(
                        1 - np.isin(frames.video[test], frames.video[train]).mean()
                    )
                    if output:
                        path = Path(folder, "predictions.parquet")
                        pq.write_table(pa.table({"id": test, "prediction": predicted}), path)
                        scored = kinsplit.score(output, path, split="test")
                        results["by group"].append(scored.standard_error)
                        results["covered"].append(scored.interval[0] <= truth <= scored.interval[1])
    return {
        key: {name: np.array(v) for name, v in results.items()} for key, results in found.items()
    }


def main() -> None:
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=1, threads_per_worker=1, **loopback) as client:
        found = experiment(int(sys.argv[1]) if sys.argv[1:] else 20, client)
    names = ("score", "truth", "error", "spread", "by group", "binomial", "covered", "whole")
    print(f"{'':42}" + "".join(f"{name:>9}" for name in names))
    for (model, split), results in sorted(found.items(), key=lambda item: item[0][0], reverse=True):
        results["error"] = results["score"] - results["truth"]
        results["spread"] = results["error"].std()
        figures = (f"{results[name].mean():9.3f}" if name in results else " " * 9 for name in names)
        print(f"{model:19}{split:23}" + "".join(figures))


if __name__ == "__main__":
    main()
