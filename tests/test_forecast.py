"""The cost model against counted runs, and the plan for a corpus that no test can run."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from distributed import Client

from kinsplit import Job, SettingsError, forecast
from kinsplit.forecast import Forecast
from kinsplit.reading.corpus import Corpus, Embeddings
from kinsplit.reading.others import Others
from kinsplit.reading.shards import Shard, Table, usual_block_rows
from kinsplit.runtime import store
from kinsplit.runtime.cluster import IDLE_WORKER_BYTES, LOOPBACK_ONLY, Size
from kinsplit.runtime.tasks import PREFIXES, Stage
from kinsplit.scheduling import run_job
from kinsplit.tuning import Tuning
from tests import corpora

CORES = 256
WORKER_BYTES = 4 * 2**30
#: Amazon S3: requests a second for each prefix, and parts of the least size in one object.
S3_WRITES, S3_READS, S3_OBJECT_BYTES = 3_500, 5_500, 10_000 * 5 * 2**20
#: The least that a request and the scheduling of a task can take.
REQUEST_S, SCHEDULING_S = 0.01, 0.001
#: A gigabit a second for each core.
BYTE_S = 8e-9


def huge(rows, shards, width=768, joined=False):
    each = rows // shards
    listed = [Shard(f"{n}.parquet", f"s3://b/{n}", [0, each], None) for n in range(shards)]
    table = Table(listed, usual_block_rows(rows))
    vectors = Embeddings(width, "<f2", [], *(["a column", (table, "ids")] * joined))
    return Corpus(listed, table.block_rows, 2 * rows * width, None, [table] * joined, vectors)


def job(**settings):
    inputs = {"metadata": "m", "embeddings": "e", "threshold": 0.9, "output": "o"}
    return Job(**inputs, label="label", group_by=["site"], **settings)


def steps_and_plan(corpus, **settings):
    budget = Size(CORES, WORKER_BYTES - IDLE_WORKER_BYTES).budget(Tuning())
    model = Forecast(job(**settings), corpus, budget, Tuning())
    return model.steps, model.plan(), budget


@pytest.mark.parametrize(("settings", "joined"), [({}, 0), ({"time": "taken"}, 0), ({}, 1)])
def test_five_billion_rows_fit_the_workers_the_scheduler_and_the_store(settings, joined):
    steps, plan, budget = steps_and_plan(huge(5 * 10**9, 5000, joined=joined), **settings)
    assert plan.tasks < 10**6 * (1 + joined)
    assert plan.worker_bytes < 0.8 * WORKER_BYTES
    for step in steps:
        assert step.load <= min(budget.task_bytes, S3_OBJECT_BYTES), step
        busy = min(CORES, step.tasks)
        waiting = REQUEST_S * (step.writes + step.input_reads + step.reads / store.CALLS_AT_ONCE)
        waiting += BYTE_S * step.input_bytes
        seconds = max((step.seconds + waiting) / busy, step.tasks * SCHEDULING_S)
        assert step.writes / seconds / min(PREFIXES, step.tasks) < S3_WRITES, step
        assert step.reads / seconds / min(PREFIXES, step.sources) < S3_READS, step
        # The input may all lie under one prefix.
        assert step.input_reads / seconds < S3_READS, step


def test_nothing_is_quadratic_in_shards_or_buckets():
    small, large = (steps_and_plan(huge(n * 10**9, n * 1000))[1] for n in (5, 20))
    for name in ("tasks", "objects", "requests"):
        assert getattr(large, name) < 8 * getattr(small, name)
    assert steps_and_plan(huge(5 * 10**9, 100_000))[1].requests < 1.1 * small.requests


def test_workers_too_small_for_a_block_are_refused_with_both_numbers():
    corpus = huge(10**8, 100)
    forecast.plan(job(), corpus, Size(2, 2**30 - IDLE_WORKER_BYTES), Tuning(), Others())
    with pytest.raises(SettingsError, match=r"about 600 MiB.*there are 512\..*--worker-memory"):
        forecast.plan(job(), corpus, Size(2, 2**29 - IDLE_WORKER_BYTES), Tuning(), Others())


def test_workers_too_small_to_fit_wide_vectors_are_refused():
    small = Size(2, 2**29 - IDLE_WORKER_BYTES)
    forecast.plan(job(), huge(10**5, 1, width=1024), small, Tuning(), Others())
    with pytest.raises(SettingsError, match=r"about 588 MiB.*--worker-memory"):
        forecast.plan(job(), huge(10**5, 1, width=2048), small, Tuning(), Others())


@pytest.fixture
def counts(monkeypatch):
    """The tasks, objects and requests of runs in this process."""
    counted = []

    def count(owner, name, kind, amount):
        original = getattr(owner, name)

        def watched(*arguments, **named):
            counted.append(Counter({kind: amount(*arguments)}))
            return original(*arguments, **named)

        monkeypatch.setattr(owner, name, watched)

    count(Stage, "_submit", "tasks", lambda stage, step, calls: len(calls))
    for name, kind in product(("write_pieces", "create"), ("objects", "requests")):
        count(store, name, kind, lambda *_: 1)
    count(store, "read", "requests", lambda *_: 1)
    count(store, "read_ranges", "requests", lambda ranges, _: len(ranges))
    return counted


SMALL = Tuning(block_rows=1000, exact_rows=0, cell_rows=100)


@pytest.mark.slow
@pytest.mark.parametrize("has_vectors", [True, False])
@pytest.mark.parametrize("tuning", [SMALL, replace(SMALL, task_bytes=80_000, fan_out=3)])
def test_the_plan_is_within_a_factor_of_two_of_a_counted_run(counts, tmp_path, tuning, has_vectors):
    rng, rows = np.random.default_rng(0), 12_000
    album = corpora.sometimes(rng, rng.integers(rows // 8, size=rows), 0.2)
    vectors = np.concatenate(
        [corpora.with_copies(rng, rows // 2), corpora.unrelated(rng, 6000, 48)]
    )
    corpus = corpora.write(
        tmp_path,
        rng.permutation(vectors) if has_vectors else None,
        album=album,
        label=rng.integers(5, size=rows),
    )
    settings = {"label": "label", "group_by": ["album"], "half_width": 0.05}
    own = Job(**corpus.settings, **settings, output=tmp_path / "out")
    with Client(
        processes=False, n_workers=1, threads_per_worker=1, set_as_default=False, **LOOPBACK_ONLY
    ) as client:
        plan = run_job(own, client, tuning).plan
    counted = sum(counts, Counter())
    assert counted.keys() == {"tasks", "objects", "requests"}
    ratios = {name: getattr(plan, name) / value for name, value in counted.items()}
    assert all(0.5 < ratio < 2 for ratio in ratios.values()), ratios
