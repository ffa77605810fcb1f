"""Clusters that cannot run the job, and one that goes away."""

import sys
from contextlib import contextmanager

import dask
import pytest
from distributed import Client, LocalCluster

from kinsplit import Job, RetryError, SettingsError, __version__
from kinsplit.engine import preflight
from kinsplit.engine.cluster import LOOPBACK_ONLY, PROFILER, local_client
from kinsplit.pipelines.series_runs import run_job
from tests import servers
from tests.faults.grid import TUNING


@pytest.fixture
def refused(settings, steps, tmp_path):
    """Runs a job that must fail before its first task, and leave nothing."""

    def run(client, kind, message, **changes):
        with pytest.raises(kind, match=message):
            run_job(Job(**settings | changes), client, TUNING)
        assert not steps.stages
        assert not list(tmp_path.glob("out*"))

    return run


@contextmanager
def after(code):
    """A cluster whose one worker has run some code."""
    with local_client(1) as started:
        started.run(exec, code, {})
        yield started


def test_no_workers(refused):
    with LocalCluster(n_workers=0, **LOOPBACK_ONLY) as cluster:
        address = cluster.scheduler_address
        refused(None, RetryError, "no worker for 1 s", patience="1s", scheduler=address)


def test_no_scheduler(refused):
    address = f"tcp://127.0.0.1:{servers.free_port()}"
    refused(
        None,
        RetryError,
        f"No Dask scheduler answers at {address}",
        scheduler=address,
        patience="0s",
    )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import sys; sys.modules['kinsplit'] = None", "cannot load kinsplit"),
        ("import kinsplit; kinsplit.__version__ = '0.0.1'", "has kinsplit 0.0.1"),
    ],
)
def test_a_worker_without_this_kinsplit(refused, code, message):
    with after(code) as changed:
        refused(changed, SettingsError, rf"The worker tcp://\S+ {message}.*kinsplit {__version__}")


@pytest.mark.parametrize("is_on", [True, False])
def test_a_profiler_that_can_freeze_a_worker_is_warned_of(caplog, is_on):
    with (
        dask.config.set({PROFILER: is_on}),
        Client(processes=False, n_workers=1, set_as_default=False, **LOOPBACK_ONLY) as inline,
    ):
        preflight.warn_of_profilers(inline)
    assert (PROFILER in caplog.text) == (is_on and sys.version_info < (3, 12))


def test_a_worker_that_sees_another_disk(refused):
    code = "from kinsplit.storage import store; store.stat = lambda url: None"
    with after(code) as changed:
        refused(changed, SettingsError, "cannot reach the storage. It does not see .*part-0")


def test_a_worker_without_a_way_to_the_store(refused, s3, monkeypatch):
    s3.fs.mkdir("unreached")
    keys = {"key": servers.KEY, "secret": servers.SECRET}
    closed = f"http://127.0.0.1:{servers.free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    with after(f"import os; os.environ['AWS_ENDPOINT_URL'] = {closed!r}") as changed:
        changes = {"output": "s3://unreached/out", "storage_option": keys, "patience": "1s"}
        refused(changed, RetryError, f"cannot reach the storage.*{closed}", **changes)
    assert not s3.fs.find("unreached")


def test_a_scheduler_that_is_killed_is_worth_a_retry(run, settings, steps, assert_undisturbed):
    port = servers.free_port()
    address, quiet = (
        f"tcp://127.0.0.1:{port}",
        ["--no-dashboard", "--dashboard-address=127.0.0.1:0"],
    )
    cli = [sys.executable, "-m", "dask"]
    with (
        servers.running(
            [*cli, "scheduler", "--host=127.0.0.1", f"--port={port}", *quiet]
        ) as scheduler,
        servers.running(
            [*cli, "worker", address, "--host=127.0.0.1", "--no-nanny", *quiet],
            DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED="False",
        ),
    ):
        steps.actions["seal", None] = scheduler.kill
        with pytest.raises(RetryError, match="The scheduler went away"):
            run_job(Job(**settings | {"scheduler": address, "patience": "10s"}), None, TUNING)
    run()
    assert_undisturbed()


def test_an_adaptive_cluster_starts_from_no_workers(settings, assert_undisturbed):
    with (
        LocalCluster(n_workers=0, threads_per_worker=1, **LOOPBACK_ONLY) as cluster,
        Client(cluster, set_as_default=False) as adaptive,
    ):
        cluster.adapt(minimum=0, maximum=2)
        run_job(Job(**settings | {"scheduler": None, "patience": "60s"}), adaptive, TUNING)
    assert_undisturbed()


def test_finished_tasks_are_kept_on_a_cluster_of_another_size(
    settings, run, steps, hooks, output, assert_undisturbed
):
    job = Job(**settings | {"scheduler": None})
    with local_client(1, 2**29) as small:
        small.register_plugin(hooks)
        steps.crash(lambda: run_job(job, small, TUNING), "search", "list")
    run()
    assert_undisturbed()
    # Each is a task's number and its step, without the folder that its budget has.
    searched = [url for url in hooks.finished(f"{output}.work") if "/search-" in url]
    tasks = [url.split("/")[-3:] for url in searched]
    assert tasks.count(["route", "0", "_ks.0.done"]) == 1
    assert tasks.count(["compare", "0", "_ks.0.done"]) == 1
