"""A weekly series of splits as a Dagster asset, with its fingerprint and its guarantee."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import dagster as dg

#: "Worth a retry", and SIGTERM. A negative code, for a driver that was killed, is retried too.
RETRYABLE = (75, 143)


class Kinsplit(dg.ConfigurableResource):
    """The command line, in a process and perhaps a virtual environment of its own."""

    job_file: str
    #: The folder or URL of the series.
    outputs: str
    program: str
    max_retries: int = 4
    retry_delay_s: float = 10

    def run(self, name: str) -> dict[str, Any]:
        """Continue the series in the named folder, and return kinsplit's result."""
        series = self.outputs.rstrip("/")
        with tempfile.TemporaryDirectory() as folder:
            result_file = Path(folder, "result.json")
            flags = [f"--series={series}", f"--output={series}/{name}"]
            flags.append(f"--result-file={result_file}")
            with subprocess.Popen([self.program, "run", self.job_file, *flags]) as driver:
                try:
                    code = driver.wait()
                finally:
                    # If the run was cancelled, let the driver stop its workers.
                    driver.terminate()
            result = json.loads(result_file.read_text()) if result_file.exists() else {}
        if code == 0:
            return result
        message = f"kinsplit exited {code}: {result.get('error') or 'see standard error'}"
        failure = dg.Failure(message, allow_retries=False)
        if code < 0 or code in RETRYABLE:
            raise dg.RetryRequested(self.max_retries, self.retry_delay_s) from failure
        raise failure


def is_proved(guarantee: dict[str, Any]) -> bool:
    """A sampled seal only bounds the leaks, and a job that ties no rows rules none out."""
    if guarantee["seal"] == "none":
        return bool(guarantee["keys"])
    return guarantee["seal"] == "exact"


@dg.asset(
    partitions_def=dg.WeeklyPartitionsDefinition(start_date="2026-01-04"),
    check_specs=[dg.AssetCheckSpec("guarantee", asset="split", blocking=True)],
)
def split(context: dg.AssetExecutionContext, kinsplit: Kinsplit) -> dg.MaterializeResult:
    """Train, validation and test manifests, in the current split of the series."""
    result = kinsplit.run(context.partition_key)
    for warning in result["warnings"]:
        context.log.warning(f"{warning['message']} {warning['remedy']}")
    latest = result["latest"]
    guarantee = latest["guarantee"]
    check = dg.AssetCheckResult(
        passed=is_proved(guarantee), description=guarantee["statement"], metadata=guarantee
    )
    rows = {f"{name}_rows": size["rows"] for name, size in latest["sizes"].items()}
    return dg.MaterializeResult(
        data_version=dg.DataVersion(latest["fingerprint"]),
        metadata={"dagster/uri": latest["output"], **rows},
        check_results=[check],
    )


weekly = dg.define_asset_job("kinsplit_weekly", [split])
defs = dg.Definitions(
    assets=[split],
    schedules=[dg.build_schedule_from_partitioned_job(weekly)],
    resources={
        "kinsplit": Kinsplit(
            job_file=dg.EnvVar("KINSPLIT_JOB"),
            outputs=dg.EnvVar("KINSPLIT_OUTPUTS"),
            program=os.getenv("KINSPLIT_PROGRAM", "kinsplit"),
        )
    },
)
