"""A continued split with references and known pairs, under faults in its own stages."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinsplit import Job
from kinsplit.pipelines.series_runs import run_job
from kinsplit.stages.publish.verify import verify
from tests import corpora
from tests.faults.grid import SETTINGS, TUNING
from tests.reference import rows_by_id

STAGES = [
    "pairs",
    "history",
    "near",
    "search",
    "references",
    "screen",
    "seal",
    "publish",
]


@pytest.fixture(scope="module")
def grown(corpus, undisturbed, client, tmp_path_factory):
    """The job's settings, and its undisturbed output."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("grown")
    ids = corpus.table["id"].to_pylist()
    columns = corpus.table.slice(5).to_pydict()
    columns = {name: values + values[:40] for name, values in columns.items()}
    columns["id"][-40:] = [f"new{n}" for n in range(40)]
    others = corpora.unrelated(rng, 20, 48)
    vectors = np.concatenate([corpus.vectors[5:], corpus.vectors[100:120], others])
    settings = corpora.write(folder, vectors, **columns).settings | SETTINGS
    pq.write_table(pa.table({"id_a": ids[10:30], "id_b": ids[30:50]}), folder / "pairs.parquet")
    np.save(folder / "theirs.npy", vectors[-3:])
    settings |= {"pairs": folder / "pairs.parquet", "reference_embeddings": folder / "theirs.npy"}
    settings |= {"previous": undisturbed.output, "independent": True}
    report = run_job(Job(**settings, output=folder / "calm"), client, TUNING)
    assert report.previous.bridges
    return settings, folder / "calm"


def assert_same(output, calm):
    verify(str(output))
    assert rows_by_id(output).equals(rows_by_id(calm))
    for name in ("history/rows", "history/absent", "history/values", "history/codes", "matches"):
        assert pq.read_table(output / name).equals(pq.read_table(calm / name))


@pytest.mark.parametrize("stage", STAGES)
def test_a_worker_killed_in_a_write(run, grown, steps, hooks, output, stage):
    steps.actions[stage, None] = hooks.kill.touch
    run(**grown[0])
    assert stage in steps.stages
    assert not hooks.kill.exists()
    assert_same(output, grown[1])


@pytest.mark.parametrize(("stage", "step"), [("near", "compare"), ("publish", "values")])
def test_a_run_that_resumes_repeats_no_finished_stage(run, grown, steps, output, stage, step):
    finished = steps.crash(lambda: run(**grown[0]), stage, step)
    run(**grown[0])
    assert "history" in finished - set(steps.stages)
    assert_same(output, grown[1])


def test_every_input_may_be_in_a_bucket(run, grown, s3, output):
    settings, calm = grown
    s3.fs.mkdir("grown")
    urls = {"storage_option": s3.options, "output": "s3://grown/next"}
    for name, path in settings.items():
        if isinstance(path, Path):
            urls[name] = f"s3://grown/{path.name}"
            s3.fs.put(str(path), urls[name], recursive=True)
    assert "near" in run(**settings | urls).timings
    s3.fs.get("grown/next", str(output), recursive=True)
    assert rows_by_id(output).equals(rows_by_id(calm))
