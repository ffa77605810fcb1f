"""Running other people's programs, each in its own environment and on loopback only."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
PATIENCE_S = 120


def needs_root():
    if os.geteuid():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("this needs root")


def run(*command, code=0, env=None, **options):
    """The finished process, whose exit code is `code` unless that is None."""
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in (env or {}).items()},
        capture_output=True,
        text=True,
        timeout=2 * PATIENCE_S,
        **options,
    )
    assert code in (None, done.returncode), f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


@contextmanager
def started(*command, log, env=None, **options):
    """A process that is killed at the end, with its group. A failure shows the end of its log."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    options |= {"env": environment, "stderr": subprocess.STDOUT, "start_new_session": True}
    with (
        log.open("w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, **options) as process,
    ):
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            sys.stderr.write(f"--- {log}\n{log.read_text()[-3000:]}\n")


def wait_for(condition):
    """The first true value that the condition returns."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {PATIENCE_S} s"
        time.sleep(0.2)
    return value


def assert_loopback_only(*processes):
    """The processes and their descendants listen somewhere, and on loopback alone."""
    family = [psutil.Process(process.pid) for process in processes]
    family += [child for parent in family for child in parent.children(recursive=True)]
    hosts = set()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            hosts |= {link.laddr.ip for link in member.net_connections() if link.status == "LISTEN"}
    assert hosts
    assert not [host for host in hosts if not ipaddress.ip_address(host).is_loopback]


def virtual_environment(folder, *requirements):
    """Returns the new environment's bin folder."""
    run(BIN / "uv", "venv", "--python", sys.executable, folder)
    run(BIN / "uv", "pip", "install", "--python", folder, *requirements)
    return folder / "bin"


def locked_environment(name, folder):
    return virtual_environment(folder, "-r", Path(__file__).parent / f"requirements/{name}.txt")
