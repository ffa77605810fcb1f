"""A finished split, for the programs that use it."""

import atexit
import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Ints
from kinsplit.errors import InputError, KinsplitError
from kinsplit.output import manifest
from kinsplit.reading import values
from kinsplit.requests import Opening
from kinsplit.runtime import access, store
from kinsplit.runtime.access import Access, Session
from kinsplit.using import stages
from kinsplit.using.finished import Finished
from kinsplit.using.joins import Join
from kinsplit.using.sets import Sets
from kinsplit.using.stages import Stages

if TYPE_CHECKING:
    import dask.dataframe
    import pyarrow.dataset


class Split:
    """What `kinsplit.open` returns.

    `columns` are those of the corpus, derived and joined ones too. They follow the manifest's, with
    `source_` before a name that it has. Their scratch lasts until Python exits. With them, rows
    that have left the corpus are left out, and `gone_rows` counts those for each set that was read.
    """

    def __init__(self, finished: Finished, settings: Opening) -> None:
        self._finished, self._settings, self.report = finished, settings, finished.report
        self.gone_rows: dict[str, int] = {}

    def dataset(self, name: str, columns: str | Sequence[str] = ()) -> "pyarrow.dataset.Dataset":
        """A set as an Arrow dataset. With `columns`, it is first copied into scratch."""
        import pyarrow.dataset

        with self._finished.reached():
            sets, made = self._sets(name, columns)
            urls = [file.url for file in self._finished.under(f"manifest/{name}")]
            if sets.reads_corpus:
                stage, urls = made.new("set"), []
                for table in sets.batches(name):
                    urls.append(stage.url(f"{len(urls)}.parquet"))
                    store.write(urls[-1], manifest.as_parquet(table))
            fs = access.locate(urls[0])[0] if urls and access.protocol(urls[0]) else None
            paths = [access.locate(url)[1] for url in urls]
        return pyarrow.dataset.dataset(paths, sets.schema, "parquet", fs)

    def dataframe(self, name: str, columns: str | Sequence[str] = ()) -> "dask.dataframe.DataFrame":
        """A set as a Dask DataFrame with Arrow types. Each partition reads its own rows."""
        import dask.dataframe

        with self._finished.reached():
            sets, _ = self._sets(name, columns)
            # Dask needs a partition, even for a set whose rows have all gone.
            found: list[Join | None] = [*sets.find(name).joins] or [None]
            joins = [partial(_partition, join) for join in found]
        frame: dask.dataframe.DataFrame = dask.dataframe.from_map(
            operator.call,
            joins,
            args=[access.of(self._settings), sets.schema],
            meta=_as_frame(sets.schema.empty_table()),
            label=f"kinsplit-{name}",
        )
        return frame

    def _sets(self, name: str, columns: str | Sequence[str]) -> tuple[Sets, Stages]:
        names = dict.fromkeys([columns] if isinstance(columns, str) else columns)
        made = Stages(stages.new_folder(self._settings.work), None)
        atexit.register(_remove, made.folder, self._settings.storage_option)
        sets = Sets(self._finished, self._settings, made, [("columns", n) for n in names])
        gone = sets.find(name).gone_rows
        self.gone_rows |= {name: gone} if sets.reads_corpus else {}
        return sets, made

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


def _as_frame(table: pa.Table) -> Any:
    """NumPy's types would round a `group` beside a null, and differ between partitions."""
    import pandas as pd

    return table.to_pandas(types_mapper=pd.ArrowDtype)


def _partition(join: Join | None, own: Access, schema: pa.Schema) -> Any:
    with access.using(Session(own)):
        tables = [schema.empty_table(), *(join.batches(schema) if join else ())]
    return _as_frame(pa.concat_tables(tables))


def _remove(folder: str, options: tuple[str, ...]) -> None:
    with suppress(KinsplitError, RuntimeError), access.using(Session(Access(options))):
        store.remove_own(folder)
