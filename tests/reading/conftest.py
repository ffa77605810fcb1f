import itertools

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinsplit import Job
from kinsplit.reading import copies, frames, sides
from kinsplit.reading.corpus import describe
from kinsplit.reading.frames import View
from kinsplit.reading.headers import read_headers
from kinsplit.reading.listing import list_corpus
from kinsplit.reading.rows import read_rows
from kinsplit.reading.times import UNDATED
from kinsplit.tuning import Tuning


@pytest.fixture
def read(stage):
    """Runs the stages that read, and gives the ids, labels, first key, times and filter."""

    def run(metadata, tuning=None, budget=(), **settings):
        paths = {"metadata": metadata, "output": "/unused"}
        job, tuning = Job(**paths | settings), tuning or Tuning()
        headers = read_headers(job, list_corpus(job)[0])
        corpus = describe(job, headers, tuning)
        if headers.text_urls:
            contents = copies.copy_all(stage(*budget), headers.text_urls, headers.request)
            corpus = describe(job, headers.copied(contents), tuning)
        joins = []
        for url in job.join:
            joins.append(sides.join(stage(*budget), corpus, url, joins))
        joined = sides.files_by_block(corpus, joins)
        blocks = read_rows(stage(*budget), job, corpus, joined).blocks
        table = pa.concat_tables(own.load_values() for own in blocks).to_pydict()
        rows = [row for own in blocks for row in own.load()[["time", "filtered"]].tolist()]
        found = {name: table[name] for name in ("id", "label") if name in table}
        if job.time:
            found["time"] = [None if time == UNDATED else time for time, _ in rows]
        if job.where:
            found["kept"] = [not is_filtered for _, is_filtered in rows]
        if job.group_by:
            view = View(corpus.recipe.keys[0], corpus.recipe.where)
            keys = (frames.spelled(b, view, j) for b, j in zip(corpus.blocks, joined, strict=True))
            found["key"] = [key and key.decode() for own in keys for key in own.to_pylist()]
        return found

    return run


@pytest.fixture
def saved(tmp_path):
    """Writes text, bytes or columns to a new file."""
    numbers = itertools.count()

    def write(content, name="table.csv"):
        path = tmp_path / f"in{next(numbers)}" / name
        path.parent.mkdir(parents=True)
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path := path.with_suffix(".parquet"))
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
