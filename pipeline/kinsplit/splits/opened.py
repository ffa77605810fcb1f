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

from kinsplit.config.commands import OpenSettings
from kinsplit.core.arrays import Ints
from kinsplit.core.errors import InputError, KinsplitError
from kinsplit.engine import executors
from kinsplit.engine.executors import Executors
from kinsplit.splits.corpus_join import Join
from kinsplit.splits.finished import FinishedSplit
from kinsplit.splits.sets import Sets
from kinsplit.stages.publish import manifest
from kinsplit.storage import access, store
from kinsplit.storage.access import Access, Session
from kinsplit.tables.columns import values

if TYPE_CHECKING:
    import dask.dataframe
    import pyarrow.dataset


class Split:
    """A finished split, as `kinsplit.open` returns it.

    `report` is the split's report. `gone_rows` has, for each set that was read with the corpus, the
    number of rows that have left the corpus since the split. Those rows are left out.

    Example:
        split = kinsplit.open("splits/v1")
        print(split.report.sizes["test"].rows)
        test = split.dataset("test").to_table()
    """

    def __init__(self, finished: FinishedSplit, settings: OpenSettings) -> None:
        self._finished, self._settings, self.report = finished, settings, finished.report
        self.gone_rows: dict[str, int] = {}

    def dataset(self, name: str, columns: str | Sequence[str] = ()) -> "pyarrow.dataset.Dataset":
        """Return a set as an Arrow dataset.

        Args:
            name: `train`, `validation`, `test` or `excluded`.
            columns: Columns of the corpus, derived and joined ones too. They follow the manifest's
                columns, with `source_` before a name that is taken. With them, the set is first
                copied into scratch, which lasts until Python exits.

        Raises:
            SettingsError: `name` is not a set.
            InputError: The corpus lacks a column, or its rows cannot be recognised any more.

        Example:
            split = kinsplit.open("splits/v1")
            for batch in split.dataset("train", columns=["path"]).to_batches():
                print(batch["path"], batch["group"])
        """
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
        """Return a set as a lazy Dask DataFrame with Arrow types.

        Each partition reads its rows when it is computed. The arguments and errors are the same as
        for `dataset`, but the set is not copied. Workers must reach the output, the corpus and, for
        text tables, side tables or a rewritten corpus, the `work` folder of `kinsplit.open`.

        Example:
            train = kinsplit.open("splits/v1").dataframe("train", columns="width")
            print(train["width"].mean().compute())
        """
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

    def _sets(self, name: str, columns: str | Sequence[str]) -> tuple[Sets, Executors]:
        names = dict.fromkeys([columns] if isinstance(columns, str) else columns)
        made = Executors(executors.new_folder(self._settings.work), None)
        atexit.register(_remove, made.folder, self._settings.storage_option)
        sets = Sets(self._finished, self._settings, made, [("columns", n) for n in names])
        gone = sets.find(name).gone_rows
        self.gone_rows |= {name: gone} if sets.reads_corpus else {}
        return sets, made

    def cv(self, ids: Iterable[Any]) -> list[tuple[Ints, Ints]]:
        """Return the folds as scikit-learn's `cv=` takes them.

        Test rows and excluded ones are in no fold, and train-only and unlabelled rows are never
        validated on. With time, each fold but the first is validated after those before it.

        Args:
            ids: The id of each row of your data, in its order. An id may repeat.

        Returns:
            For each fold, the (train, validation) indices into `ids`, as arrays of integers.

        Raises:
            InputError: The split has no folds, or lacks one of the ids.

        Example:
            folds = kinsplit.open("splits/v1").cv(frame["id"])
            scores = sklearn.model_selection.cross_val_score(model, X, y, cv=folds)
        """
        if not self.report.folds:
            raise InputError(f"{self.report.output} has no folds. Split with --folds.")
        with self._finished.reached():
            fold, is_scored = self._folds(_as_bytes(ids))
        is_timed, pairs = bool(self.report.settings["time"]), []
        for number in range(is_timed, len(self.report.folds)):
            trains = (fold >= 0) & (fold < number if is_timed else fold != number)
            pairs.append((np.flatnonzero(trains), np.flatnonzero((fold == number) & is_scored)))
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
            url = self.report.output
            raise InputError(f"{len(unknown):,} ids are not in {url}, such as {example!r}.")
        index = pc.index_in(ids, different).to_numpy()
        return fold[index], is_scored[index]


def _as_bytes(ids: Iterable[Any]) -> pa.Array:
    array = ids if isinstance(ids, pa.Array | pa.ChunkedArray) else pa.array(ids)
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    return values.as_bytes(values.plain(array))


def _as_frame(table: pa.Table) -> Any:
    """NumPy's types would round a `group` beside a null, and differ between partitions."""
    import pandas as pd

    return table.to_pandas(types_mapper=pd.ArrowDtype)


def _partition(join: Join | None, credentials: Access, schema: pa.Schema) -> Any:
    with access.using(Session(credentials)):
        tables = [schema.empty_table(), *(join.batches(schema) if join else ())]
    return _as_frame(pa.concat_tables(tables))


def _remove(folder: str, options: tuple[str, ...]) -> None:
    with suppress(KinsplitError, RuntimeError), access.using(Session(Access(options))):
        store.remove_marked(folder)
