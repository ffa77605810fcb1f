"""The work folder: which job uses which stage's scratch, and removing it afterwards."""

from dataclasses import dataclass, field

from kinsplit.core.digests import digest
from kinsplit.storage import store
from kinsplit.storage.scratch import DONE
from kinsplit.storage.store import MARK


@dataclass(frozen=True)
class WorkFolder:
    """Scratch for the jobs that write one output. Other outputs' jobs may share the folder."""

    url: str
    output: str
    #: Another driver's success removes this one's marks, while it may still be writing.
    _reserved: set[str] = field(default_factory=set)

    @property
    def _users(self) -> str:
        return f"{self.url}/kinsplit-users"

    @property
    def _marks_url(self) -> str:
        return f"{self._users}/{digest(self.output)}"

    def folder(self, name: str) -> str:
        """Return the URL of the stage folder with this name."""
        return f"{self.url}/{name}"

    def reserve(self, name: str) -> None:
        """Mark a stage's folder as in use."""
        self._reserved.add(name)
        store.write(f"{self._marks_url}/{MARK}{name}", self.output.encode())

    def _stages(self) -> dict[str, bool]:
        """The names of this output's stage folders, and whether another output uses each."""
        marks = [file.url.rpartition(f"/{MARK}") for file in store.files_under(self._users)]
        shared = {name for folder, _, name in marks if folder != self._marks_url}
        ours = {name for folder, _, name in marks if folder == self._marks_url}
        return {name: name in shared for name in ours | self._reserved}

    def has(self, stage: str) -> bool:
        """Whether this output has reserved a folder for a stage of this name."""
        return any(name.startswith(f"{stage}-") for name in self._stages())

    def invalidate(self) -> None:
        """Have every stage run again. The data stays, since another driver may be reading it."""
        folders = [self.folder(name) for name in self._stages()]
        store.in_threads(lambda folder: store.remove_marked(folder, DONE), folders)

    def clear(self) -> None:
        """Remove this output's stage folders, unless another output uses them."""
        stages = self._stages()
        unshared = [self.folder(name) for name, is_shared in stages.items() if not is_shared]
        store.in_threads(store.remove_marked, unshared)
        # The marks go last, so that a later run can finish what a kill cut off.
        store.remove([f"{self._marks_url}/{MARK}{name}" for name in stages])
        for folder in (self._marks_url, self._users):
            store.remove_if_empty(folder)
