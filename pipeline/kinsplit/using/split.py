"""A finished split, for the programs that use it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Ints
from kinsplit.errors import InputError
from kinsplit.reading import values
from kinsplit.using.finished import Finished


class Split:
    """What `kinsplit.open` returns. Each file is checked against its checksum as it is read."""

    def __init__(self, finished: Finished) -> None:
        self._finished, self.report = finished, finished.report

    def cv(self, ids: Iterable[Any]) -> list[tuple[Ints, Ints]]:
        """The folds as scikit-learn's `cv=` takes them: (train, validation) indices into `ids`.

        Test rows and excluded ones are in neither, and train-only and unlabelled rows are never
        validated on. With time, each fold but the first is validated after those before it.
        """
        if not self.report.folds:
            raise InputError(f"{self.report.output} has no folds. Split with --folds.")
        with self._finished.reached():
            fold, is_scored = self._folds(_spelled(ids))
        is_timed, pairs = bool(self.report.settings["time"]), []
        for own in range(is_timed, len(self.report.folds)):
            trains = (fold >= 0) & (fold < own if is_timed else fold != own)
            pairs.append((np.flatnonzero(trains), np.flatnonzero((fold == own) & is_scored)))
        return pairs

    def _folds(self, ids: pa.Array) -> tuple[Ints, np.ndarray]:
        """Each id's fold or -1, and whether it may be validated on."""
        settings, different = self.report.settings, ids.unique()
        marks = [name for name in ("label", "train_only") if settings.get(name)]
        fold, is_scored = np.full(len(different), -2), np.ones(len(different), bool)
        for file in self._finished.under("manifest"):
            table = file.table(["id", "fold", *marks])
            index = pc.index_in(values.as_bytes(table["id"].combine_chunks()), different)
            table, at = table.filter(index.is_valid()), index.drop_null().to_numpy()
            fold[at] = table["fold"].fill_null(-1).to_numpy()
            if "label" in marks:
                is_scored[at] &= table["label"].is_valid().to_numpy()
            if "train_only" in marks:
                is_scored[at] &= ~table["train_only"].to_numpy()
        if len(unknown := np.flatnonzero(fold == -2)):
            example = values.shown(different[unknown[0]].as_py() or b"")
            raise InputError(
                f"{len(unknown):,} ids are not in {self.report.output}, such as {example!r}."
            )
        index = pc.index_in(ids, different).to_numpy()
        return fold[index], is_scored[index]


def _spelled(ids: Iterable[Any]) -> pa.Array:
    own = ids if isinstance(ids, pa.Array | pa.ChunkedArray) else pa.array(ids)
    whole = own.combine_chunks() if isinstance(own, pa.ChunkedArray) else own
    return values.as_bytes(values.plain(whole))
