"""The rows of each set, with any columns of the corpus."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from kinsplit.assignment.rules import SPLITS
from kinsplit.errors import SettingsError
from kinsplit.reading import parquet
from kinsplit.requests import Opening
from kinsplit.using import joins
from kinsplit.using.finished import Finished
from kinsplit.using.source import Found, Source, may_have_changed
from kinsplit.using.stages import Stages


class Sets:
    """The corpus is opened for columns, or if it has changed and was named or `needs_shards`."""

    def __init__(
        self,
        finished: Finished,
        settings: Opening,
        stages: Stages,
        wanted: Sequence[tuple[str, str]],
        *,
        needs_shards: bool = False,
    ) -> None:
        self._finished, self._found = finished, dict[str, Found]()
        self.schema = parquet.read_footer(finished.under("manifest/test")[0].url).schema
        is_asked = needs_shards or settings.metadata
        is_read = wanted or (is_asked and may_have_changed(finished, settings))
        self._source = Source(finished, settings, stages, wanted) if is_read else None
        if self._source:
            self.schema = self._source.schema(self.schema)

    @property
    def reads_corpus(self) -> bool:
        return self._source is not None

    def find(self, name: str) -> Found:
        if name not in SPLITS:
            raise SettingsError(f"{name!r} is not a set. Name one of {', '.join(SPLITS)}.")
        if not self._source:
            return Found(joins.alone(self._finished.under(f"manifest/{name}")))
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
        for join in self.find(name).joins:
            yield from join.batches(self.schema)
