"""The record of every scoring.

Entries are numbered and created only if absent, so of two calls that meet, one reads the other's
entry before it decides.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from kinsplit.core.errors import InputError, SettingsError
from kinsplit.results.answers import Tries
from kinsplit.storage import store


class Candidate(BaseModel):
    """One model's predictions."""

    url: str
    #: Of those for the set's rows, and of the whole table. A continued set may have other rows.
    digests: tuple[str, str]
    value: float


class Entry(BaseModel):
    """One call of `score`, as the ledger stores it."""

    token: str
    time: datetime
    output: str
    metric: str
    candidates: list[Candidate]
    biased: bool


class Terms(NamedTuple):
    """Where a set's scorings are recorded, and how many are allowed."""

    ledger: str
    #: The folder of this set's entries, within the ledger.
    folder: str
    #: None for a set that may be scored freely.
    budget: int | None
    may_exceed: bool


class _Tally:
    def __init__(self) -> None:
        #: For each digest, whether it was biased when it was first scored.
        self.biased: dict[str, bool] = {}
        self.candidates = self.spent = 0

    def is_new(self, candidate: Candidate) -> bool:
        return not any(digest in self.biased for digest in candidate.digests)

    def was_biased(self, candidate: Candidate) -> bool:
        return any(self.biased.get(digest) for digest in candidate.digests)

    def add(self, entry: Entry) -> None:
        self.spent += any(map(self.is_new, entry.candidates))
        for candidate in entry.candidates:
            self.candidates += (is_new := self.is_new(candidate))
            biased = entry.biased if is_new else self.was_biased(candidate)
            self.biased = dict.fromkeys(candidate.digests, biased) | self.biased


def _parsed(url: str, data: bytes) -> Entry:
    try:
        return Entry.model_validate_json(data)
    except ValidationError:
        raise InputError(f"{url} is damaged, or is not a ledger entry. Restore it.") from None


def record(
    terms: Terms, output: str, metric: str, candidates: Sequence[Candidate]
) -> tuple[bool, Tries]:
    """Add an entry to the ledger. Return whether the score is biased, and the counts so far.

    Predictions that were scored before cost nothing. Raises `SettingsError`, and records nothing,
    if new ones would exceed the budget and the terms do not allow that.
    """
    folder, seen = f"{terms.ledger}/{terms.folder}", _Tally()
    names = (f.url.rpartition("/")[2].removesuffix(".json") for f in store.files_under(folder))
    # A listing may miss an entry that is being written, and then show a later one.
    number = max((int(name) for name in names if name.isdecimal()), default=0)
    urls = [f"{folder}/{n:06}.json" for n in range(1, number + 1)]
    for url, data in zip(urls, store.in_threads(store.read_if_present, urls), strict=True):
        seen.add(_parsed(url, data or b""))
    while True:
        is_repeat = not any(map(seen.is_new, candidates))
        is_over = not is_repeat and terms.budget is not None and seen.spent >= terms.budget
        if is_over and not terms.may_exceed:
            times = "once" if seen.spent == 1 else f"{seen.spent} times"
            raise SettingsError(
                f"The test set has been scored {times} with other predictions, and its budget is "
                f"{terms.budget}: see {folder}. Choose models on validation, or pass --reuse-test "
                "for a score that is marked as biased."
            )
        biased = is_over or any(map(seen.was_biased, candidates))
        entry = Entry(
            token=uuid4().hex,
            time=datetime.now(UTC),
            output=output,
            metric=metric,
            candidates=list(candidates),
            biased=biased,
        )
        url = f"{folder}/{(number := number + 1):06}.json"
        seen.add(held := _parsed(url, store.create(url, entry.model_dump_json(indent=2).encode())))
        if held.token == entry.token:
            counts = {"candidates": seen.candidates, "spent": seen.spent, "is_repeat": is_repeat}
            return biased, Tries(url=terms.ledger, budget=terms.budget, **counts)
