"""The rows of each set, with any columns of the corpus."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from kinsplit.assignment.rules import SPLITS
from kinsplit.errors import SettingsError
from kinsplit.reading import parquet
from kinsplit.requests import Opening
from kinsplit.using import source
from kinsplit.using.finished import Finished
from kinsplit.using.source import Join, Source
from kinsplit.using.stages import Stages


class Sets:
    """The corpus is opened only if columns are wanted."""

    def __init__(
        self,
        finished: Finished,
        settings: Opening,
        stages: Stages,
        wanted: Sequence[tuple[str, str]],
    ) -> None:
        self._finished = finished
        self.schema = parquet.read_footer(finished.under("manifest/test")[0].url).schema
        self._source = Source(finished, settings, stages, wanted) if wanted else None
        if self._source:
            self.schema = self._source.schema(self.schema)

    def joins(self, name: str) -> list[Join]:
        if name not in SPLITS:
            raise SettingsError(f"{name!r} is not a set. Name one of {', '.join(SPLITS)}.")
        files = self._finished.under(f"manifest/{name}")
        return self._source.joins(files) if self._source else source.alone(files)

    def batches(self, name: str) -> Iterator[pa.Table]:
        for join in self.joins(name):
            yield from join.batches(join.file.table(), self.schema)
