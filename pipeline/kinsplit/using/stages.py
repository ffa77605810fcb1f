"""Where the commands on a finished split run their stages, and keep their scratch."""

import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

from distributed import Client

from kinsplit.errors import KinsplitError, SettingsError
from kinsplit.runtime import access, checkup, cluster, inline, store
from kinsplit.runtime.calls import Run
from kinsplit.runtime.checkup import Presence
from kinsplit.runtime.inline import Inline
from kinsplit.runtime.tasks import Stage
from kinsplit.tuning import Tuning


@dataclass
class Stages:
    folder: str
    client: Client | None

    def __post_init__(self) -> None:
        self._numbers, self._budget = count(), inline.BUDGET
        if self.client:
            self._presence = Presence(self.client, access.session().access.patience_s)
            self._presence.wait()
            checkup.check_versions(self.client)
            try:
                checkup.check_reach(self.client, [], [self.folder])
            except SettingsError as error:
                raise SettingsError(f"{error} Name such a folder with --work.") from None
            self._budget = cluster.size_of(self.client).budget(Tuning())

    def new(self, name: str) -> Stage:
        folder = f"{self.folder}/{name}-{next(self._numbers)}"
        if self.client is None:
            return Inline(name, folder, self._budget)
        run = Run(access.session().access)
        return Stage(name, folder, self.client, self._budget, run, False, self._watch)

    def _watch(self) -> None:
        self._presence.check()


def new_folder(work: str | None) -> str:
    if work is None:
        return tempfile.mkdtemp(prefix="kinsplit-")
    return f"{store.absolute(work)}/kinsplit-{uuid.uuid4().hex}"


@contextmanager
def passing(work: str | None, client: Client | None = None) -> Iterator[Stages]:
    """Stages whose scratch is removed afterwards."""
    folder = new_folder(work)
    try:
        yield Stages(folder, client)
    finally:
        with suppress(KinsplitError):
            store.remove_own(folder)
