"""The files of a finished split."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from kinsplit.errors import InputError, SettingsError
from kinsplit.incremental.ledger import STATE, Kept, State
from kinsplit.output import claim, hidden, vault
from kinsplit.output.files import REPORT, SUCCESS, Success
from kinsplit.output.verify import read_split
from kinsplit.report import Report
from kinsplit.requests import Reading
from kinsplit.runtime import access, store
from kinsplit.runtime.access import Session
from kinsplit.series import log
from kinsplit.settings import given
from kinsplit.storage_options import SECRET_IN_URL, has_secret

Path = str | os.PathLike[str]


def absolute(what: str, path: Path) -> str:
    """A URL that is given as an argument."""
    if has_secret(url := os.fspath(path)) or not url:
        raise SettingsError(f"{what}: {SECRET_IN_URL if url else 'give a path or a URL'}.")
    return store.absolute(url)


class Finished:
    """Each file is checked against its checksum as it is read. Use it within `reached`.

    `output` may be the root of a series, which stands for its current split.
    """

    def __init__(self, output: Path, settings: Reading) -> None:
        self.settings = settings
        with self.reached():
            self.url = log.resolved(absolute("OUTPUT", output))
            self.files = {file.path: Kept(self.url, file) for file in read_split(self.url).files}
            self.report = Report.model_validate_json(self.files[REPORT].read())

    @contextmanager
    def reached(self) -> Iterator[None]:
        with access.using(Session(access.of(self.settings))):
            yield

    @cached_property
    def state(self) -> State:
        return State.model_validate_json(self.files[STATE].read())

    @property
    def label_kind(self) -> str | None:
        label = self.report.settings["label"]
        return self.report.balance[label].kind if label else None

    @property
    def has_classes(self) -> bool:
        return self.label_kind in ("class", "list")

    def under(self, folder: str) -> list[Kept]:
        return [own for path, own in self.files.items() if path.startswith(f"{folder}/")]

    def in_vault(self, url: str) -> dict[str, list[Kept]]:
        """The split's files in a vault, by their folder there. Its manifests are in none."""
        if not self.report.settings["vault"]:
            raise SettingsError(f"{self.url} was split without a vault. Leave out --vault.")
        folder = vault.folder(absolute("--vault", url), self.report.fingerprint)
        if (data := store.read_if_present(f"{folder}/{SUCCESS}")) is None:
            raise InputError(f"--vault {url} has no labels of this split: {folder} is not there.")
        files = defaultdict(list)
        for file in claim.parse(Success, folder, data).files:
            files[file.path.rpartition("/")[0]].append(Kept(folder, file))
        return files

    def stated(self, *names: str) -> dict[str, Any]:
        """Those of the split's settings that were given."""
        own = given(self.report.settings)
        return {name: own[name] for name in names if name in own}


def is_hidden(file: Kept) -> bool:
    """Whether a manifest file has rows of any block, whose places are in the vault."""
    return f"/{hidden.PREFIX}" in file.file.path


def block_of(file: Kept) -> int:
    """The number of a manifest file's block."""
    return int(file.file.path.rpartition("-")[2].partition(".")[0])
