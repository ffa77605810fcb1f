"""Four intervals on a corpus that changes, of which one fails, and the rules across all of them."""

import json

import numpy as np
import pyarrow.parquet as pq

import kinsplit
from tests import corpora

#: The images of each week, and those that are back under new ids. The second has a cut shard.
_WEEKS = [(range(600), ()), (range(700), ()), (range(200, 900), ()), (range(200, 1100), range(200))]
HELD = ("validation", "test")


class Weeks:
    """`settings` name the corpus, and the splits go to the series at `root`."""

    def __init__(self, s3, folder, name):
        self._s3, self._folder, self._corpus = s3, folder, f"{name}-corpus"
        self.settings = {name: f"s3://{self._corpus}/{name}" for name in ("metadata", "embeddings")}
        self.root = f"s3://{name}-series"
        for bucket in (self._corpus, self.root):
            s3.fs.mkdir(bucket)

    def _publish(self, numbers, reuploads):
        ids = np.array([*numbers, *np.add(reuploads, 10**6)], np.int64)
        columns = {"label": ids % 3, "album": ids // 2}
        corpora.images(self._folder, numbers, reuploads, 0.95, **columns)
        self._s3.fs.put(f"{self._folder}/", self._corpus, recursive=True)

    def _images(self, output):
        rows = pq.read_table(f"{output.removeprefix('s3://')}/manifest", filesystem=self._s3.fs)
        return {row["id"] % 10**6: row["split"] for row in rows.to_pylist()}

    @property
    def latest(self):
        return json.loads(self._s3.fs.cat(f"{self.root}/latest.json"))

    def play(self, interval):
        """`interval(week, fails)` returns the output that it hands downstream, unless it fails."""
        outputs, earlier = [], []
        for week, images in enumerate(_WEEKS):
            self._publish(*images)
            if fails := week == 1:
                shard = f"{self._corpus}/metadata/part-0.parquet"
                self._s3.fs.pipe(shard, self._s3.fs.cat(shard)[:-99])
                interval(week, fails)
                assert self.latest["output"] == outputs[-1]
                continue
            outputs.append(interval(week, fails))
            assert self.latest["output"] == outputs[-1]
            now = self._images(outputs[-1])
            assert {*now.values()} >= {"train", *HELD}
            for then in earlier:
                for image in now.keys() & then.keys():
                    assert now[image] not in HELD or then[image] != "train"
                    assert now[image] == then[image] or image not in images[0]
            earlier.append(now)
        history = kinsplit.history(self.root, storage_option=self._s3.options)
        assert [f"{self.root}/{run.name}" for run in history.runs] == outputs
        assert history.runs[-1].changes["test"].added
        return outputs
