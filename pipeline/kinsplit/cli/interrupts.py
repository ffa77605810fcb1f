"""Ctrl-C and SIGTERM: stop in order if that is quick, and stop anyway if it is not."""

import os
import signal
import threading
from contextlib import suppress

import psutil

from kinsplit.core.errors import InterruptError
from kinsplit.core.processes import INTERRUPTS

#: Kubernetes and Slurm send SIGKILL after 30 s.
_GRACE_S = 10


def _end_now(exit_code: int) -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(exit_code)


def _interrupt(number: int, _: object) -> None:
    # `timeout` and Slurm send it twice, and the second must not cut the clean-up short.
    for other in INTERRUPTS:
        signal.signal(other, lambda *_: None)
    error = InterruptError(number)
    timer = threading.Timer(_GRACE_S, _end_now, [error.exit_code])
    timer.daemon = True
    timer.start()
    raise error


def raise_on_signals() -> None:
    """Make Ctrl-C and SIGTERM raise `InterruptError`, and end the process soon after anyway."""
    for number in INTERRUPTS:
        # A shell has its background jobs ignore Ctrl-C.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
