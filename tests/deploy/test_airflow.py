"""The DAG, executed by real Airflow."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.deploy.programs import ROOT, locked_environment, run


class Airflow:
    def __init__(self, folder):
        self.program = locked_environment("airflow", folder / "venv") / "airflow"
        self.database = folder / "airflow.db"
        self.environment = {
            "AIRFLOW_HOME": folder,
            "AIRFLOW__CORE__DAGS_FOLDER": ROOT / "jobs/airflow",
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": 1,
            "AIRFLOW__METRICS__OTEL_ON": "false",
            "AIRFLOW__TRACES__OTEL_ON": "false",
        }
        run(self.program, "db", "migrate", env=self.environment)

    def query(self, sql, *values):
        with closing(sqlite3.connect(self.database)) as database:
            return database.execute(sql, values).fetchall()

    def tasks(self, date):
        """Each task's state and tries in the run of that date."""
        sql = "select task_id, t.state, try_number from task_instance t join dag_run using (run_id)"
        rows = self.query(f"{sql} where date(logical_date) = ?", date)
        return {name: (state, tries) for name, state, tries in rows}

    @property
    def announced(self):
        events = self.query("select extra from asset_event order by id")
        return [json.loads(extra) for (extra,) in events]


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    return Airflow(tmp_path_factory.mktemp("airflow"))


@pytest.fixture
def execute(airflow, counted, proxy):
    def dag_run(job, date, code=0, series="s3://splits/airflow/"):
        variables = {
            "AIRFLOW_VAR_KINSPLIT_JOB": job,
            "AIRFLOW_VAR_KINSPLIT_PROGRAM": counted.program,
        }
        variables |= (
            airflow.environment | {"AIRFLOW_VAR_KINSPLIT_OUTPUTS": series} | proxy.s3.environment
        )
        return run(
            airflow.program, "dags", "test", "kinsplit_weekly", date, env=variables, code=code
        )

    return dag_run


def test_each_interval_continues_the_series_and_is_announced(airflow, execute, job_file, weeks):
    job = job_file(**weeks.settings)

    def interval(week, fails):
        date = f"2026-02-{1 + 7 * week:02}"
        done = execute(job, date, int(fails), weeks.root)
        if fails:
            ended = {"split": ("failed", 1), "announce": ("upstream_failed", 0)}
            assert airflow.tasks(date) == ended
            lines = (done.stdout + done.stderr).splitlines()
            assert [line for line in lines if "kinsplit exited 3: " in line and "part-0" in line]
        else:
            assert airflow.tasks(date) == {"split": ("success", 1), "announce": ("success", 1)}
        assert airflow.announced[-1]["fingerprint"] == weeks.latest["fingerprint"]
        return airflow.announced[-1]["output"]

    assert weeks.play(interval)[0] == f"{weeks.root}/2026-02-01T000000"
    count = len(airflow.announced)
    execute(job, "2026-01-25", series=weeks.root)
    assert airflow.announced[count:] == airflow.announced[count - 1 : count]


def test_an_outage_is_retried_on_the_same_folder(
    airflow, execute, job_file, proxy, counted, assert_right
):
    proxy.fault = counted.fail_first_start
    execute(job_file(patience="2s"), "2026-03-01")
    output = "s3://splits/airflow/2026-03-01T000000"
    assert airflow.tasks("2026-03-01")["split"] == ("success", 2)
    assert [f"--output={output}" in start.split() for start in counted.starts] == [True, True]
    assert_right(output)
