"""What the command tells the program that started it: the result file and the JSON log."""

import json

import pytest

from tests import servers
from tests.cli.commands import kinsplit

pytestmark = pytest.mark.slow


@pytest.fixture
def call(flags, tmp_path):
    """The exit code, the result and the events of a run. Every line of the log must be JSON."""

    def run(*extra, base=flags):
        path = tmp_path / "results/result.json"
        done = kinsplit(*base, *extra, "--result-file", path, "--log-format", "json")
        events = list(map(json.loads, done.stderr.splitlines()))
        assert all(event.keys() >= {"time", "level", "event", "message"} for event in events)
        result = json.loads(path.read_text())
        assert result["exit_code"] == done.returncode
        return result, events

    return run


def test_success_and_the_same_job_again(call, flags, tmp_path):
    result, events = call("--workers", 1, base=flags[:-2])
    report = json.loads((tmp_path / "out/report.json").read_text())
    shared = {
        key: report[key] for key in ("output", "fingerprint", "sizes", "guarantee", "warnings")
    }
    shared |= {"latest": None, "unchanged": False}
    assert result == shared | {"status": "succeeded", "exit_code": 0, "error": None}
    assert [events[0]["event"], events[-1]["event"]] == ["plan", "done"]
    assert {event["stage"] for event in events if event["event"] == "stage"} == report[
        "timings"
    ].keys()
    codes = [event["code"] for event in events if event["event"] == "warning"]
    assert codes == [warning["code"] for warning in report["warnings"]] != []

    again, events = call()
    assert (again, events[0]["event"]) == (result, "already_done")
    taken, _ = call("--seed", 1)
    assert (taken["status"], taken["exit_code"], taken["sizes"]) == ("failed", 5, {})


def test_a_dry_run_is_no_success(call):
    assert call("--dry-run")[0]["status"] == "planned"


@pytest.mark.parametrize(
    ("extra", "code", "message"),
    [
        (["--half-width", "wide"], 2, "--half-width 'wide'"),
        (["--treshold=1"], 2, "--threshold"),
        (["missing.toml"], 2, "missing.toml"),
        (["--time", "line\nbreak"], 3, "no column"),
        (["--strict"], 3, "cap of 20%"),
    ],
)
def test_a_failure_is_in_the_result_and_the_last_event(call, tmp_path, extra, code, message):
    result, events = call(*extra)
    assert (result["status"], result["exit_code"]) == ("failed", code)
    assert result["output"] == str(tmp_path / "out")
    assert message in result["error"]
    assert (events[-1]["event"], events[-1]["message"]) == ("failed", result["error"])


def test_a_store_that_is_down_exits_75(call, flags):
    down = servers.S3(f"http://127.0.0.1:{servers.free_port()}")
    result, events = call(
        "--output", "s3://splits/v1", *down.flags, "--patience", "2s", base=flags[:-4]
    )
    assert result["exit_code"] == 75
    assert "retry" in {event["event"] for event in events}
    assert servers.SECRET not in str([result, events])


@pytest.mark.parametrize(
    "typed",
    [
        ["--storage-option", "secret", "hunter2-abc"],
        ["--storage-option", "secret:hunter2-abc"],
        ["--storage-option", "secret=", "hunter2-abc"],
        ["--storage-options=secret=hunter2-abc"],
        ["--output", "s3://key:hunter2-abc@splits/v1"],
        ["--metadata", "https://127.0.0.1/a.parquet?X-Amz-Signature=hunter2-abc"],
    ],
)
def test_a_mistyped_secret_is_not_shown(call, typed):
    result, events = call(*typed)
    assert result["exit_code"] == 2
    assert "hunter2" not in str([result, events])


def test_a_result_file_inside_the_output_is_refused(flags, tmp_path):
    done = kinsplit(*flags, "--result-file", tmp_path / "out/result.json")
    assert (done.returncode, "outside --output" in done.stderr) == (2, True)
    assert not (tmp_path / "out").exists()
