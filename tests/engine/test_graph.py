"""The stage graph and its runner, on stages that only note that they ran."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kinsplit import InputError, Job, RetryError
from kinsplit.engine import Budget, Ranges, after, derive, graph, identified, lazy, stage
from kinsplit.engine.runner import Runner
from kinsplit.engine.worker import Run
from kinsplit.storage import access, scratch
from kinsplit.storage.work_folder import WorkFolder

INTEGER = np.dtype(np.int64)
WAIT_S = 60
ran = []


@pytest.fixture
def evaluate(client, tmp_path):
    """Evaluates a promise as a new run would, in one work folder. `ran` is of that run alone."""
    work = WorkFolder(str(tmp_path / "work"), str(tmp_path / "out"))

    def run(promise):
        ran.clear()
        with ThreadPoolExecutor(1) as background:
            runner = Runner(client, Budget(2**20, 8), Run(), work, lambda: 2, background)
            return runner.recovering(lambda: runner.evaluate(promise))

    return run


@stage("add")
def add(executor, a, b) -> int:
    ran.append((a, b))
    return a + b


def test_a_stage_runs_once_and_only_if_it_is_needed(evaluate):
    shared, _unused = add(1, 2), add(5, 5)
    assert evaluate(add(shared, derive(abs, shared))) == 6
    assert ran == [(1, 2), (3, 3)]


def test_a_changed_argument_repeats_its_stage_and_what_follows_and_no_other(evaluate):
    def total(first):
        return add(add(first, 1), add(10, 10))

    assert (evaluate(total(1)), evaluate(total(1)), ran) == (22, 22, [])
    assert (evaluate(total(2)), ran) == (23, [(2, 1), (3, 20)])


def test_a_value_is_keyed_by_its_identity_and_a_check_by_nothing(evaluate):
    assert evaluate(add(identified(1, "one"), after(2, add(7, 7)))) == 3
    assert ran == [(7, 7), (1, 2)]
    assert (evaluate(add(identified(100, "one"), after(2, add(8, 8)))), ran) == (3, [(8, 8)])
    assert evaluate(add(identified(100, "another"), after(2))) == 102


def test_a_stage_is_keyed_by_the_settings_that_it_declares_and_can_read_no_other(evaluate):
    @stage("read", settings=["seed"])
    def read(executor, job, name) -> int:
        ran.append(name)
        return getattr(job, name)

    def job(**settings):
        return Job(metadata="m", output="o", **settings)

    assert evaluate(read(job(seed=1), "seed")) == 1
    assert (evaluate(read(job(seed=1, folds=3), "seed")), ran) == (1, [])
    assert evaluate(read(job(seed=2), "seed")) == 2
    with pytest.raises(AttributeError, match="folds"):
        evaluate(read(job(folds=3), "folds"))


@pytest.mark.parametrize(("is_repeatable", "expected"), [(True, 1), (False, 2)])
def test_what_follows_an_unrepeatable_stage_is_keyed_by_its_result(
    evaluate, tmp_path, is_repeatable, expected
):
    results = iter([1, 2])

    @stage("changing", is_repeatable=is_repeatable)
    def changing(executor) -> int:
        return next(results)

    assert evaluate(add(changing(), 0)) == 1
    next(tmp_path.glob("work/changing-*/*stage.done")).unlink()
    assert evaluate(add(changing(), 0)) == expected


def wait_for_the_other(task, mine, other) -> bool:
    mine.touch()
    deadline = time.monotonic() + WAIT_S
    while not other.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return other.exists()


def test_independent_stages_have_tasks_on_the_cluster_at_once(evaluate, tmp_path):
    @stage("meet")
    def meet(executor, mine, other) -> bool:
        return executor.one("wait", wait_for_the_other, tmp_path / mine, tmp_path / other)

    assert evaluate([meet("a", "b"), meet("b", "a")]) == [True, True]


def test_of_two_failures_the_one_written_first_is_raised(evaluate):
    second_failed = threading.Event()

    @stage("fail")
    def fail(executor, name) -> None:
        if name == "first":
            assert second_failed.wait(WAIT_S)
        second_failed.set()
        raise InputError(name)

    with pytest.raises(InputError, match="first"):
        evaluate([fail("first"), fail("second")])


def test_a_failure_does_not_wait_for_a_long_stage_that_comes_earlier(evaluate, monkeypatch):
    monkeypatch.setattr("kinsplit.engine.runner._GRACE_S", 0)

    @stage("endless")
    def endless(executor) -> None:
        assert access.session().ended.wait(WAIT_S)

    with pytest.raises(TypeError):
        evaluate([endless(), add(1, None)])


@stage("count", runs=["add"])
def count_up(run, limit, otherwise) -> int:
    total = 0
    while total < limit:
        total = run(add(total, 1))
    return total or run(otherwise)


def test_a_loop_reuses_its_stages_and_runs_a_lazy_argument_only_on_demand(evaluate):
    assert (evaluate(count_up(2, lazy(add(9, 9)))), ran) == (2, [(0, 1), (1, 1)])
    assert (evaluate(count_up(2, lazy(add(9, 9)))), ran) == (2, [])
    assert (evaluate(count_up(0, lazy(add(9, 9)))), ran) == (18, [(9, 9)])


def test_each_name_is_logged_once_and_as_reused_only_if_nothing_ran(evaluate, caplog):
    def logged(promise):
        caplog.clear()
        with caplog.at_level("INFO", "kinsplit"):
            evaluate(promise)
        return [(record.fields["stage"], record.fields["reused"]) for record in caplog.records]

    assert logged(add(add(1, 1), 1)) == [("add", False)]
    assert logged(add(add(1, 1), 1)) == [("add", True)]
    assert logged(add(add(1, 1), 2)) == [("add", False)]


def test_the_printed_graph_has_the_nearest_stages_alone():
    first = add(1, 1)
    second = add(derive(abs, first), 1)
    third = add(first, second)
    a, b, c = (promise.of_node for promise in (first, second, third))
    assert graph.stages_of(third) == {a: [], b: [a], c: [b]}


def test_a_promise_cannot_steer_the_code_that_builds_the_graph():
    with pytest.raises(TypeError, match="no value yet"):
        bool(add(1, 1))


def put_number(task, number, log) -> Ranges:
    with Path(log).open("a") as file:
        file.write(f"{number}\n")
    return task.put(np.array([number], INTEGER))


@stage("make")
def make(executor, count, log) -> list[Ranges]:
    return executor.each("put", put_number, range(count), log)


@pytest.mark.parametrize(
    ("losses", "tasks"), [(0, "012"), (1, "0112"), (2, "0011122"), (3, None)], ids=str
)
def test_a_lost_file_repeats_its_task_then_its_stage_and_then_is_an_error(
    evaluate, tmp_path, losses, tasks
):
    log, left = tmp_path / "log", [losses]

    @stage("sum")
    def total(executor, parts) -> int:
        if left[0]:
            left[0] -= 1
            Path(parts[1][0].url).unlink()
        return sum(int(scratch.load(part, INTEGER)[0]) for part in parts)

    root = [total(make(3, str(log))), add(1, 1)]
    if tasks is None:
        with pytest.raises(RetryError, match="has gone"):
            evaluate(root)
        return
    assert evaluate(root) == [3, 2]
    assert "".join(sorted(log.read_text().split())) == tasks
    assert ran == [(1, 1)]


def test_a_lost_file_repeats_all_of_a_stage_that_is_not_repeatable(evaluate, tmp_path):
    log, is_lost = tmp_path / "log", []

    @stage("sum")
    def total(executor, parts) -> int:
        if not is_lost:
            is_lost.append(Path(parts[1][0].url).unlink())
        return sum(int(scratch.load(part, INTEGER)[0]) for part in parts)

    assert evaluate(total(stage("make", is_repeatable=False)(make.work)(3, str(log)))) == 3
    assert "".join(sorted(log.read_text().split())) == "001122"


def lose_or_linger(task, number, folder) -> None:
    """At their first attempts, one task loses a file while the other is still running."""
    if (folder / f"tried{number}").exists():
        return
    assert wait_for_the_other(task, folder / f"tried{number}", folder / f"tried{1 - number}")
    if number:
        scratch.read(task.url("absent"))
    (folder / "ending").write_text(str(access.session().ended.wait(WAIT_S)))


def test_a_task_that_still_runs_when_a_file_is_lost_is_stopped(evaluate, tmp_path):
    @stage("linger")
    def linger(executor) -> list[None]:
        return executor.each("try", lose_or_linger, range(2), tmp_path)

    assert evaluate(linger()) == [None, None]
    assert wait_for_the_other(None, tmp_path / "done", tmp_path / "ending")
    assert (tmp_path / "ending").read_text() == "True"
