"""The join stage: give every row of the corpus its columns of a side table."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import find
from kinsplit.reading import column_types, frames, matching
from kinsplit.reading.columns import Stored
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.frames import View
from kinsplit.reading.matching import MATCH, SLOT, Side
from kinsplit.reading.shards import Block
from kinsplit.runtime import exchange, scratch, table_exchange
from kinsplit.runtime.exchange import Exchange, Parcel, Spill
from kinsplit.runtime.table_exchange import FRAME
from kinsplit.runtime.tasks import Stage, Task

#: No column of a job has this name.
_SLOT = ""


class Joined(NamedTuple):
    #: For each block, a table with a row for each of the block's.
    urls: list[str]
    matched_rows: int
    unused_rows: int
    #: The first row that has a value which the side table lacks, and how many have.
    lacking_position: int | None
    lacking_rows: int


def files_by_block(corpus: Corpus, joins: Sequence[Joined]) -> list[list[str]]:
    return [[own.urls[block.number] for own in joins] for block in corpus.blocks]


def our_view(corpus: Corpus, number: int) -> View:
    """The corpus's column for side table `number`, from 1."""
    return View([corpus.recipe.joins[number - 1].ours], corpus.recipe.where_before(number))


def join(stage: Stage, corpus: Corpus, what: str, earlier: Sequence[Joined]) -> Joined:
    """Join the first side table that is not among the earlier ones."""
    number = len(earlier) + 1
    own, table = corpus.recipe.joins[number - 1], corpus.sides[number - 1]
    ours = Side(corpus, our_view(corpus, number), files_by_block(corpus, earlier))
    theirs = Side(table, View([own.theirs], table=number))
    # A row that silently lost its side columns would lose the keys among them.
    is_loose = corpus.recipe.key_form != "exact"
    found = matching.match(stage, ours, theirs, what, refuses_near_misses=is_loose)

    schema = pa.schema((c.name, column_types.common(c.what, c.kinds)) for c in own.fetched)
    by_block = Exchange(FRAME, len(corpus.blocks), stage.budget.fan_out)
    jobs = (
        (run, own.fetched, number, schema, batch, corpus.block_rows, by_block)
        for run, parcels in zip(table.runs, found.by_run, strict=True)
        for batch in exchange.batches(parcels, corpus.block_rows)
    )
    fetched = by_block.deliver(stage, "rows", exchange.flatten(stage.map("fetch", _fetch, jobs)))
    blocks = zip(corpus.blocks, found.slot_urls, fetched, strict=True)
    placed = stage.map("place", _place, ((*block, schema) for block in blocks))
    urls, matched, lacking, counts = zip(*placed, strict=True)
    first = min(exchange.flatten(lacking), default=None)
    return Joined(list(urls), sum(matched), found.unused_rows, first, sum(counts))


def _fetch(
    task: Task,
    run: Block,
    columns: Sequence[Stored],
    number: int,
    schema: pa.Schema,
    parcels: Sequence[Parcel],
    block_rows: int,
    by_block: Exchange,
) -> list[Spill]:
    matches, parts, start = exchange.load(parcels, MATCH), [], run.start
    matches = matches.take(np.argsort(matches["theirs"], kind="stable"))
    for frame in frames.frames(run, View(columns, table=number)):
        own = matches[slice(*np.searchsorted(matches["theirs"], [start, start + frame.rows]))]
        rows = own["theirs"] - start
        cells = {c.name: frame.in_type(c, schema.field(c.name).type).take(rows) for c in columns}
        parts.append(pa.table(cells | {_SLOT: own["slot"].copy()}))
        start += frame.rows
    table = pa.concat_tables(parts).combine_chunks()
    return table_exchange.send(by_block, task.url("rows"), table, matches["slot"] // block_rows)


def _place(
    task: Task, block: Block, slots_url: str, parcels: Sequence[Parcel], schema: pa.Schema
) -> tuple[str, int, list[int], int]:
    empty = schema.append(pa.field(_SLOT, pa.int64())).empty_table()
    table = pa.concat_tables([empty, *table_exchange.load(parcels)]).combine_chunks()
    slots = scratch.read_array(slots_url, SLOT).astype(np.int64)
    index, is_found = find(table[_SLOT].to_numpy() - block.start, slots)
    scratch.write_table(task.url("columns"), table.take(pa.array(index, mask=~is_found)))
    lacking = block.positions[~is_found & (slots >= 0)]
    return task.url("columns"), int(is_found.sum()), lacking[:1].tolist(), len(lacking)
