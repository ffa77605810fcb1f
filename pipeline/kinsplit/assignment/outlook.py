"""The outlook stage: what an assignment would publish, counted before the seal is paid for."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array
from kinsplit.assignment.rules import EXCLUDED, REASONS, SPLITS, TRAIN, Assignment
from kinsplit.groups.members import Grouped
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage


class Outlook(NamedTuple):
    #: By split.
    rows: list[int]
    #: By split, the sum of the squares of the groups' counted rows.
    squares: list[int]
    #: By reason: the excluded rows, and the train-only rows among them.
    excluded: list[int]
    train_only: list[int]
    train_only_in_train: int
    folds: list[int]
    late_rows: int
    #: The rows of held-out groups that no round has sealed yet.
    unsealed_rows: int


def survey(
    stage: Stage, blocks: Sequence[Grouped], assignment: Assignment, sealed: Sequence[list[Parcel]]
) -> Outlook:
    jobs = [(block, assignment, done) for block, done in zip(blocks, sealed, strict=True)]
    return stage.fold("count", _count, jobs, _added)


def by_reason(counts: Sequence[int]) -> Counter[str]:
    return +Counter(dict(zip(REASONS, counts, strict=True)))


def _count(block: Grouped, assignment: Assignment, sealed: Sequence[Parcel]) -> Outlook:
    rows = block.load()
    split, reason, late = assignment.judge(rows)
    is_unsealed = (assignment.group_splits(rows) != TRAIN) & ~rows.bad
    is_unsealed[exchange.load(sealed, INDEX)] = False

    def counts(codes: Array, length: int, weights: Array | None = None) -> list[int]:
        return list(map(int, np.bincount(codes, weights, length)))

    folds = assignment.folds
    return Outlook(
        rows=counts(split, len(SPLITS)),
        squares=counts(split, len(SPLITS), rows.group_counted),
        excluded=counts(reason[split == EXCLUDED], len(REASONS)),
        train_only=counts(reason[(split == EXCLUDED) & rows.train_only], len(REASONS)),
        train_only_in_train=int(np.sum((split == TRAIN) & rows.train_only)),
        folds=counts(assignment.fold_of(rows)[split == TRAIN], folds.folds) if folds else [],
        late_rows=int(late.sum()) if assignment.timed else 0,
        unsealed_rows=int(is_unsealed.sum()),
    )


def _added(parts: list[Outlook]) -> Outlook:
    # Python's own integers, since the squares of a giant's rows may not fit 64 bits.
    sums = (np.array(field, object).sum(axis=0) for field in zip(*parts, strict=True))
    return Outlook(*(np.asarray(total).tolist() for total in sums))
