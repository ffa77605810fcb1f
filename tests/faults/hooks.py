"""Faults that strike inside a worker, in the middle of a write."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from distributed import WorkerPlugin

from kinsplit.engine import worker as calls
from kinsplit.storage import store


class Hooks(WorkerPlugin):
    """Files in the folder steer every worker: `kill` ends one of them, `full` fills the disk."""

    def __init__(self, folder):
        self.kill, self.full, self._log = folder / "kill", folder / "full", folder / "finished"
        self._log.touch()

    def finished(self, work):
        """A name for each time that a task in the work folder ran to its end."""
        return [url for url in self._log.read_text().splitlines() if url.startswith(f"{work}/")]

    def setup(self, worker):
        new_file, create_copy, keep = store._new_file, store.create_copy, calls.keep

        def faulty(path):
            file = new_file(path)
            with suppress(FileNotFoundError):
                self.kill.unlink()
                os.write(file.fileno(), b"half")
                os.kill(os.getpid(), signal.SIGKILL)
            if self.full.exists():
                file.close()
                return Path("/dev/full").open("wb")
            return file

        def faulty_copy(source, url, data):
            if "://" not in source:
                with faulty(Path(f"{source}.probe")) as file:
                    file.write(b"entry")
            return create_copy(source, url, data)

        def noted(url, *rest):
            with self._log.open("a") as file:
                file.write(f"{url}\n")
            return keep(url, *rest)

        store._new_file, store.create_copy, calls.keep = faulty, faulty_copy, noted
