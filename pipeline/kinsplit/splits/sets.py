"""The rows of each set, with any columns of the corpus."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from kinsplit.config.commands import OpenSettings
from kinsplit.core.errors import SettingsError
from kinsplit.core.schema import SPLITS
from kinsplit.engine.executors import Executors
from kinsplit.splits import corpus_join
from kinsplit.splits.finished import FinishedSplit
from kinsplit.splits.source import LocatedSet, Source, may_have_changed
from kinsplit.tables.formats import parquet


class Sets:
    """The sets of a finished split, with the `wanted` columns of the corpus, each a flag and a
    name.

    Without such columns, the corpus is read only if it may have changed, and either `settings`
    names it or `needs_shards` is set.
    """

    def __init__(
        self,
        finished: FinishedSplit,
        settings: OpenSettings,
        stages: Executors,
        wanted: Sequence[tuple[str, str]],
        *,
        needs_shards: bool = False,
    ) -> None:
        self._finished, self._found = finished, dict[str, LocatedSet]()
        self.schema = parquet.read_footer(finished.under("manifest/test")[0].url).schema
        is_asked = needs_shards or settings.metadata
        is_read = wanted or (is_asked and may_have_changed(finished, settings))
        self._source = Source(finished, settings, stages, wanted) if is_read else None
        if self._source:
            self.schema = self._source.schema(self.schema)

    @property
    def reads_corpus(self) -> bool:
        return self._source is not None

    def find(self, name: str) -> LocatedSet:
        """Locate a set's rows. Raises `SettingsError` if `name` is not a set."""
        if name not in SPLITS:
            raise SettingsError(f"{name!r} is not a set. Name one of {', '.join(SPLITS)}.")
        if not self._source:
            return LocatedSet(corpus_join.alone(self._finished.under(f"manifest/{name}")))
        if name not in self._found:
            self._found[name] = self._source.find(name)
        return self._found[name]

    @property
    def shards(self) -> list[str]:
        """The names of the shards that the rows found so far may be in."""
        if self._source and any(found.has_moved for found in self._found.values()):
            return [shard.name for shard in self._source.corpus.shards]
        return list(self._finished.state.starts)

    def batches(self, name: str) -> Iterator[pa.Table]:
        """Yield a set's rows as tables of `schema`."""
        for join in self.find(name).joins:
            yield from join.batches(self.schema)
