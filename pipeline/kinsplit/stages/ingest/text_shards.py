"""The text stage: copy the job's columns of CSV and JSON Lines shards into Parquet."""

from kinsplit.engine import stage
from kinsplit.stages.cost_model import ROW_SCRATCH_BYTES, CostModel
from kinsplit.tables import text_copies
from kinsplit.tables.vectors import SPAN_BYTES

_BYTE_S = 20e-9


def _estimate(model: CostModel, urls: list[str]) -> None:
    size = model.corpus.text_bytes
    step = model.add("text/copy", len(urls), 1, 0, size * _BYTE_S)
    step.reads_input(len(urls) + size / SPAN_BYTES, size)
    model.lasting_bytes += model.rows * ROW_SCRATCH_BYTES if size else 0


copy_text = stage("text", _estimate)(text_copies.copy_all)
