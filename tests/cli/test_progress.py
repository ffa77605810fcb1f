"""Progress of stages that run at the same time."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from rich.progress import Progress

from kinsplit.cli import progress
from kinsplit.core.logs import log, log_event


def report(stage, step, done, total):
    fields = {"stage": stage, "step": step, "done": done, "total": total}
    log_event("progress", f"{stage}: {done}", logging.DEBUG, **fields)


@pytest.fixture
def bars(monkeypatch, caplog):
    """A function that returns what each bar shows."""
    drawn = Progress(disable=True)
    caplog.set_level(logging.DEBUG, log.name)
    monkeypatch.setattr(log, "handlers", [progress._Bars(drawn)])
    return lambda: sorted(
        (t.description, t.fields["step"], t.completed, t.total) for t in drawn.tasks
    )


def test_each_stage_has_one_bar_whatever_thread_reports(bars):
    def work(number):
        for done in range(201):
            report(f"stage{number % 2}", f"step{number}", done, 201)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert [(bar[0], *bar[2:]) for bar in bars()] == [("stage0", 400, 402), ("stage1", 400, 402)]


def test_a_bar_adds_up_only_the_running_steps(bars):
    report("rows", "read", 1, 4)
    report("search", "scan", 2, 9)
    report("rows", "hash", 3, 6)
    assert bars() == [("rows", "read, hash", 4, 10), ("search", "scan", 2, 9)]
    report("rows", "read", 4, 4)
    report("rows", "hash", 4, 6)
    assert bars()[0] == ("rows", "hash", 4, 6)
    log_event("stage", "rows: done", stage="rows")
    report("rows", "check", 0, 2)
    assert bars()[0] == ("rows", "check", 0, 2)


def test_a_busy_stage_does_not_take_the_lines_of_another(monkeypatch, capsys):
    second = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: second))
    with progress.shown():
        for second in range(25):
            report("rows", "read", second, 99)
            report("search", "scan", second, 99)
    lines = [line.partition(" ")[2] for line in capsys.readouterr().err.splitlines()]
    assert lines == ["rows: 10", "search: 10", "rows: 20", "search: 20"]
