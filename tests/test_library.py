"""`kinsplit.run` as a guest in a notebook, a script and someone else's process."""

import json
import subprocess
import sys

import nbclient
import nbformat
import pytest
from distributed import Client, default_client

import kinsplit
from tests import corpora

#: Prints what a run changed in a new process, whose logging and environment are its own.
GUEST = """
import json, logging, multiprocessing, os, signal, sys, warnings
import dask, distributed, kinsplit

def state():
    loggers = [logging.getLogger(name) for name in ("", "kinsplit", "distributed", "fsspec")]
    return {
        "environment": dict(os.environ),
        "folder": os.getcwd(),
        "logging": [(o.level, o.propagate, [(h, h.level) for h in o.handlers]) for o in loggers],
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "dask": json.dumps(dask.config.config, default=str, sort_keys=True),
        "children": multiprocessing.active_children(),
        "hooks": (sys.excepthook, warnings.showwarning, sys.stdout, sys.stderr),
    }

if __name__ == "__main__":
    logging.basicConfig(level="WARNING")
    before = state()
    kinsplit.run(kinsplit.Job(metadata="metadata", group_by="key", output="out", workers=1))
    print([name for name, value in state().items() if value != before[name]])
"""


@pytest.fixture
def settings(tmp_path):
    return corpora.write(tmp_path, key=list(range(50))).settings | {"group_by": "key"}


def script(folder, text):
    (folder / "script.py").write_text(text)
    return subprocess.run(
        [sys.executable, "script.py"], cwd=folder, capture_output=True, text=True, timeout=300
    )


@pytest.mark.usefixtures("settings")
@pytest.mark.slow
def test_a_run_prints_nothing_and_leaves_the_process_as_it_was(tmp_path):
    done = script(tmp_path, GUEST)
    assert (done.stdout, done.stderr) == ("[]\n", "")
    assert (tmp_path / "out/_SUCCESS").exists()


@pytest.mark.usefixtures("settings")
@pytest.mark.slow
def test_a_script_without_a_guard_is_told_so(tmp_path):
    done = script(tmp_path, GUEST.replace('__name__ == "__main__"', "True"))
    assert done.stderr.splitlines()[-1].startswith("kinsplit.core.errors.SettingsError: ")
    assert "__main__" in done.stderr.splitlines()[-1]


def test_the_callers_client_stays_the_default_and_holds_no_task(client, settings, tmp_path):
    with Client(client.scheduler.address) as callers:
        future = callers.submit(sum, [1, 2])
        kinsplit.run(kinsplit.Job(**settings, output=tmp_path / "a"), client=callers)
        kinsplit.run(
            kinsplit.Job(**settings, output=tmp_path / "b", scheduler=callers.scheduler.address)
        )
        with pytest.raises(kinsplit.InputError):
            kinsplit.run(
                kinsplit.Job(**settings, output=tmp_path / "c", strict=True), client=callers
            )
        assert default_client() is callers
        assert future.result() == 3
        assert set(callers.futures) == {future.key}


def test_a_failure_is_raised_and_recorded(settings, tmp_path):
    path = tmp_path / "result.json"
    with pytest.raises(kinsplit.InputError, match="no column") as failure:
        kinsplit.run(kinsplit.Job(**settings, time="t", output=tmp_path / "out", result_file=path))
    assert json.loads(path.read_text())["error"] == str(failure.value)


@pytest.mark.usefixtures("settings")
@pytest.mark.slow
def test_a_notebook_needs_no_guard(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    cell = nbformat.v4.new_code_cell(
        "import kinsplit\n"
        "job = kinsplit.Job(metadata='metadata', group_by='key', output='out', workers=1)\n"
        "kinsplit.run(job).sizes['test'].rows"
    )
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=tmp_path, timeout=300)
    assert [output.get("data") for output in cell.outputs] == [{"text/plain": "10"}]
