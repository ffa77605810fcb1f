"""Workers that die, come, go, repeat themselves and run out of disk, in every stage."""

import os
from collections import Counter, deque

import pytest

from kinsplit import RetryError
from kinsplit.engine.executor import Executor
from tests.faults.grid import BEFORE, STAGES

every_stage = pytest.mark.parametrize("stage", STAGES)


@every_stage
def test_a_worker_killed_in_a_write(run, steps, hooks, client, assert_undisturbed, stage):
    before = set(client.run(os.getpid).values())
    steps.actions[stage, None] = hooks.kill.touch
    run()
    assert_undisturbed()
    client.wait_for_workers(2)
    assert len(before - set(client.run(os.getpid).values())) == 1


def test_workers_that_leave_and_join_in_every_stage(run, client, monkeypatch, assert_undisturbed):
    submit, cluster, replaced = Executor._submit, client.cluster, []

    def replace_one(stage, step, calls):
        futures = submit(stage, step, calls)
        if stage.name not in replaced:
            replaced.append(stage.name)
            del cluster.worker_spec[next(iter(cluster.worker_spec))]
            cluster.scale(2)
            cluster.sync(cluster._correct_state)
        return futures

    before = set(client.nthreads())
    monkeypatch.setattr(Executor, "_submit", replace_one)
    run()
    assert_undisturbed()
    assert set(STAGES) <= set(replaced)
    assert not before & set(client.nthreads())


@pytest.mark.parametrize("when", ["at once", "a step later"])
def test_every_task_run_twice(run, hooks, output, monkeypatch, assert_undisturbed, when):
    submit, again, repeats = Executor._submit, deque(), []

    def twice(stage, step, calls):
        if when == "at once":
            pairs = [submit(stage, step, [call, call]) for call in calls]
            stage.client.gather(pairs)
            return [second for _, second in pairs]
        futures = submit(stage, step, calls)
        again.append((stage, step, calls))
        if len(again) > 1:
            repeats.extend(stage.client.gather(submit(*again.popleft())))
        return futures

    monkeypatch.setattr(Executor, "_submit", twice)
    run()
    assert_undisturbed()
    runs = Counter(Counter(hooks.finished(f"{output}.work")).values())
    # A late repeat fails if its stage has ended, and has removed the files that it reads.
    failed = sum(isinstance(result, Exception) for result in repeats)
    assert runs[1] <= failed + sum(len(calls) for *_, calls in again) < runs[2]


@every_stage
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="this system has no /dev/full")
def test_a_full_disk_is_worth_a_retry(run, steps, hooks, output, assert_undisturbed, stage):
    steps.actions[stage, None] = hooks.full.touch
    with pytest.raises(RetryError, match=r"No space left.*Free some space"):
        run()
    hooks.full.unlink()
    assert not (output / "_SUCCESS").exists()
    steps.stages.clear()
    run()
    assert_undisturbed()
    assert not set(steps.stages) & BEFORE[stage] & set(STAGES[:6])


def test_a_cluster_that_loses_every_worker_is_worth_a_retry(run, steps, client, assert_undisturbed):
    steps.actions["seal", None] = lambda: client.cluster.scale(0)
    with pytest.raises(RetryError, match="no worker for 1 s"):
        run(patience="1s")
    client.cluster.scale(2)
    run()
    assert_undisturbed()
