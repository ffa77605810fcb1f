"""`explain`, `score` and `export` give the same on a cluster as without one."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kinsplit
from kinsplit import InputError
from kinsplit.config.tuning import Tuning
from kinsplit.pipelines.series_runs import run_job
from tests import corpora

ROWS = np.arange(600)


@pytest.fixture(scope="module")
def output(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    corpus = corpora.write(folder / "corpus", key=ROWS % 200, label=ROWS % 2, note=["=1+1"] * 600)
    job = kinsplit.Job(**corpus.settings, output=folder / "out", group_by="key", label="label")
    run_job(job, client, Tuning(partition_rows=100))
    return folder / "out"


def test_explain(output, client, steps):
    answer = kinsplit.explain(output, 7, 407, scheduler=client.scheduler.address)
    assert answer.chain
    assert answer == kinsplit.explain(output, 7, 407)
    assert {*steps.stages} == {"explain"}


def test_score(output, client, tmp_path, steps):
    pq.write_table(
        pa.table({"id": ROWS, "prediction": ROWS % 3 % 2}), path := tmp_path / "a.parquet"
    )
    here = kinsplit.score(output, path, ledger=tmp_path / "here")
    there = kinsplit.score(output, path, ledger=tmp_path / "there", client=client)
    assert there.model_dump(exclude={"ledger"}) == here.model_dump(exclude={"ledger"})
    assert {*steps.stages} == {"predictions", "baseline"}


@pytest.mark.parametrize("form", ["csv", "huggingface", "webdataset"])
def test_export(output, client, tmp_path, steps, form):
    def files(folder, **settings):
        kinsplit.export(output, folder, format=form, **settings)
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}

    assert files(tmp_path / "there", client=client) == files(tmp_path / "here") != {}
    assert "export" in steps.stages


def test_a_workers_refusal_reaches_the_caller(output, client, tmp_path):
    with pytest.raises(InputError, match="formula"):
        kinsplit.export(output, tmp_path / "rows.csv", columns="note", client=client)
    assert not (tmp_path / "rows.csv").exists()
