"""The asset, materialised by real Dagster."""

import json

import numpy as np
import pytest

from tests import corpora
from tests.deploy.programs import ROOT, locked_environment, run

DEFINITIONS = ROOT / "jobs/dagster/kinsplit_assets.py"
#: Runs in Dagster's environment, and prints what the instance has on record.
READ_RECORD = """
import json, dagster as dg
instance, record = dg.DagsterInstance.get(), {"retries": 0}
for entry in instance.all_logs(instance.get_runs()[0].run_id):
    data = entry.dagster_event and entry.dagster_event.event_specific_data
    match entry.dagster_event_type:
        case dg.DagsterEventType.ASSET_MATERIALIZATION:
            record["version"] = data.materialization.tags["dagster/data_version"]
            record |= {name: entry.value for name, entry in data.materialization.metadata.items()}
        case dg.DagsterEventType.ASSET_CHECK_EVALUATION:
            record |= {data.check_name: data.passed, "seal": data.metadata["seal"].value}
        case dg.DagsterEventType.STEP_UP_FOR_RETRY:
            record["retries"] += 1
        case dg.DagsterEventType.STEP_FAILURE:
            record["error"] = data.error.to_string()
print(json.dumps(record))
"""


@pytest.fixture(scope="module")
def dagster(tmp_path_factory):
    return locked_environment("dagster", tmp_path_factory.mktemp("dagster") / "venv")


@pytest.fixture
def materialise(dagster, counted, proxy, tmp_path):
    (tmp_path / "dagster.yaml").write_text("telemetry: {enabled: false}")

    def partition(job, key, code=0, series=None):
        variables = {
            "DAGSTER_HOME": tmp_path,
            "DAGSTER_DISABLE_TELEMETRY": 1,
        } | proxy.s3.environment
        variables |= {
            "KINSPLIT_JOB": job,
            "KINSPLIT_OUTPUTS": series or f"s3://splits/dagster-{key}",
        }
        variables |= {"KINSPLIT_PROGRAM": counted.program}
        command = [dagster / "dagster", "asset", "materialize", "--python-file", DEFINITIONS]
        command += ["--select=split", f"--partition={key}"]
        run(*command, env=variables, cwd=tmp_path, code=code)
        return json.loads(run(dagster / "python", "-c", READ_RECORD, env=variables).stdout)

    return partition


def test_after_an_outage_the_asset_has_the_fingerprint_and_passes(
    materialise, job_file, proxy, counted, assert_right
):
    proxy.fault = counted.fail_first_start
    record = materialise(job_file(patience="2s"), "2026-02-01")
    report = assert_right(output := "s3://splits/dagster-2026-02-01/2026-02-01")
    assert record["version"] == report["fingerprint"]
    assert record["dagster/uri"] == output
    assert record["test_rows"] == report["sizes"]["test"]["rows"]
    assert (record["retries"], record["seal"], record["guarantee"]) == (1, "exact", True)


def test_a_sampled_seal_fails_the_check_and_the_run(materialise, job_file, tmp_path):
    corpus = corpora.write(tmp_path, corpora.unrelated(np.random.default_rng(0), 45_000))
    paths = {name: str(corpus.settings[name]) for name in ("metadata", "embeddings")}
    sizes = {"test_size": 12_000, "validation_size": 12_000}
    job = job_file(**paths, **sizes, label=None, group_by=None, seal="sample")
    record = materialise(job, "2026-02-08", code=1)
    assert (record["retries"], record["seal"], record["guarantee"]) == (0, "sample", False)


@pytest.mark.parametrize(("keys", "week"), [(["album"], "2026-03-01"), ([], "2026-03-08")])
def test_without_vectors_the_check_asks_for_a_key(materialise, job_file, keys, week):
    job = job_file(embeddings=None, threshold=None, group_by=keys)
    record = materialise(job, week, code=0 if keys else 1)
    assert (record["seal"], record["guarantee"]) == ("none", bool(keys))


def test_each_partition_continues_the_series(materialise, job_file, weeks):
    def interval(week, fails):
        # Latest first, as a backfill may run them.
        key = f"2026-02-{22 - 7 * week:02}"
        record = materialise(job_file(**weeks.settings), key, int(fails), weeks.root)
        if fails:
            assert (record.keys(), record["retries"]) == ({"retries", "error"}, 0)
            assert "kinsplit exited 3: " in record["error"]
            return None
        assert (record["version"], record["guarantee"]) == (weeks.latest["fingerprint"], True)
        return record["dagster/uri"]

    weeks.play(interval)
