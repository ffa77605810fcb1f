"""Ctrl-C and SIGTERM."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests import reference
from tests.cli.commands import COMMAND, kinsplit


def lives_on(process):
    """A process that is ending closes its files a moment before it is dead."""
    with suppress(psutil.NoSuchProcess):
        for _ in range(200):
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            time.sleep(0.01)
        return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "to_group", "after"),
    [
        # A terminal and Slurm signal the whole process group, and Kubernetes its first process.
        (signal.SIGINT, True, "plan:"),
        (signal.SIGINT, True, "rows: done"),
        (signal.SIGTERM, True, "rows: done"),
        (signal.SIGTERM, False, "plan:"),
        (signal.SIGTERM, False, "rows: done"),
    ],
)
def test_one_line_no_stray_process_and_finished_work_kept(flags, tmp_path, number, to_group, after):
    result = tmp_path / "result.json"
    words = map(str, [*flags[:-2], "--workers", 1, "--result-file", result])
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*COMMAND, *words], process_group=0, preexec_fn=restore, **pipes) as run:
        next(line for line in run.stderr if after in line)
        time.sleep(0.1 if after == "plan:" else 0)
        family = psutil.Process(run.pid).children(recursive=True)
        (os.killpg if to_group else os.kill)(run.pid, number)
        # This ends only when every process that inherited the pipe has gone.
        rest = run.stderr.read()
    assert run.returncode == 128 + number
    assert [line for line in rest.splitlines() if line and ": done in" not in line] == [
        "Interrupted. Run the same command again to resume."
    ]
    assert family
    assert not [process for process in family if lives_on(process)]
    assert json.loads(result.read_text())["status"] == "interrupted"

    again = kinsplit(*flags)
    assert again.returncode == 0
    assert ("rows: reused" in again.stderr) or after == "plan:"
    assert len(reference.read_manifest(tmp_path / "out")) == 3000
