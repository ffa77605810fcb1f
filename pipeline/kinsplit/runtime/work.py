"""The work folder: which job uses which stage's scratch, and removing it afterwards."""

from dataclasses import dataclass

from kinsplit.runtime import store
from kinsplit.runtime.tasks import digest


@dataclass(frozen=True)
class Work:
    """Scratch for the jobs that write one output. Other outputs' jobs may share the folder."""

    url: str
    output: str

    @property
    def _users(self) -> str:
        return f"{self.url}/kinsplit-users"

    @property
    def _own(self) -> str:
        return f"{self._users}/{digest(self.output)}"

    def reserve(self, name: str) -> str:
        """The URL of a stage's folder, marked as in use."""
        store.write(f"{self._own}/{name}", self.output.encode())
        return f"{self.url}/{name}"

    def clear(self, stage: str = "") -> None:
        """Remove this output's stage folders, or one stage's, unless another output uses them."""
        marks = [file.url.rpartition("/") for file in store.files_under(self._users)]
        shared = {name for folder, _, name in marks if folder != self._own}
        for folder, _, name in marks:
            if folder == self._own and name.startswith(stage):
                if name not in shared:
                    store.remove(f"{self.url}/{name}")
                store.remove(f"{folder}/{name}")
        for folder in (self._own, self._users, self.url):
            store.remove_if_empty(folder)
