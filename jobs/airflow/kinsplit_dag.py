"""Continue a series of splits each week, in a folder named for the run's date.

Airflow Variables: `kinsplit_job` (a job file on the workers), `kinsplit_outputs` (the folder or URL
of the series) and, if it is not on PATH, `kinsplit_program`.
"""

import json
import logging
import subprocess
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from airflow.sdk import Asset, Variable, dag, task
from airflow.sdk.exceptions import AirflowFailException

SPLITS = Asset("kinsplit_splits")
#: "Worth a retry", and SIGTERM. A negative code, for a driver that was killed, is retried too.
RETRYABLE = (75, 143)
log = logging.getLogger(__name__)


def run_kinsplit(command: list[str]) -> int:
    """A process of its own, since a task may be a daemon, which cannot start Dask workers."""
    with subprocess.Popen(command, stderr=subprocess.STDOUT) as driver:
        try:
            return driver.wait()
        finally:
            # If the task timed out, let the driver stop its workers.
            driver.terminate()


@task(retries=4)
def split(dag_run: Any = None) -> dict[str, Any]:
    """Returns kinsplit's result: its warnings, and the `latest` split of the series."""
    # Never the clock: a retry must find the folder of the attempt before it.
    date = dag_run.logical_date or dag_run.run_after
    series = Variable.get("kinsplit_outputs").rstrip("/")
    command = [Variable.get("kinsplit_program", "kinsplit"), "run", Variable.get("kinsplit_job")]
    command += [f"--series={series}", f"--output={series}/{date:%Y-%m-%dT%H%M%S}"]
    with tempfile.TemporaryDirectory() as folder:
        result_file = Path(folder, "result.json")
        code = run_kinsplit([*command, f"--result-file={result_file}"])
        result = json.loads(result_file.read_text()) if result_file.exists() else {}
    if code == 0:
        return result
    message = f"kinsplit exited {code}: {result.get('error') or 'see the log above'}"
    if code < 0 or code in RETRYABLE:
        raise RuntimeError(message)
    raise AirflowFailException(message)


@task(outlets=[SPLITS])
def announce(result: dict[str, Any], outlet_events: Any = None) -> None:
    """Start the DAGs that are scheduled on the asset, and tell them which split to read."""
    latest = result["latest"]
    log.info("%s: %s", latest["output"], latest["guarantee"]["statement"])
    for warning in result["warnings"]:
        log.warning("%s %s", warning["message"], warning["remedy"])
    outlet_events[SPLITS].extra = {name: latest[name] for name in ("output", "fingerprint")}


# Each run splits the corpus as it is then, so catching up would find nothing to do.
@dag(
    schedule="@weekly",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
)
def kinsplit_weekly() -> None:
    announce(split())


kinsplit_weekly()
