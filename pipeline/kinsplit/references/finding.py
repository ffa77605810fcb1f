"""The references stage: each row's match in one reference, if it has any."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.arrays import INDEX, Records, records, run_flags
from kinsplit.groups import lookup
from kinsplit.groups.forest import BY_PAIR
from kinsplit.groups.members import Source
from kinsplit.reading import frames, keys, unpacking, vectors
from kinsplit.reading.columns import Column
from kinsplit.reading.frames import View
from kinsplit.reading.keys import KeyForm
from kinsplit.reading.others import ReferenceVectors
from kinsplit.reading.row_files import RowFiles
from kinsplit.reading.shards import Block, Table
from kinsplit.reading.vectors import Vectors
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal import stage as seal
from kinsplit.seal.stage import Coded, Terms

#: A row of a block, and a position in the reference. `key` and `similarity` are as in a link.
MATCH = np.dtype(
    [("row", np.int64), ("theirs", np.int64), ("similarity", np.float64), ("key", np.int64)]
)


class Matched(NamedTuple):
    #: For each block: the best `MATCH` of each row that has one, and those rows as `INDEX`.
    matches: list[list[Parcel]]
    rows: list[list[Parcel]]
    bad_vectors: int = 0
    #: The keys that have a value in the reference.
    keys: Sequence[int] = ()

    @property
    def matched_rows(self) -> int:
        return sum(map(exchange.count, self.rows))


def by_vectors(
    stage: Stage, reference: ReferenceVectors, terms: Terms, blocks: Sequence[tuple[Source, Coded]]
) -> Matched:
    """Every reference vector meets every row, as a held-out row does in the seal."""
    _, table, embeddings = reference
    view = View([embeddings.column]) if embeddings.column else None
    matrices = unpacking.in_order(stage, table, embeddings, view).matrices
    theirs = vectors.by_block(table, embeddings, matrices)
    query = np.dtype([theirs[0].field, terms.fit.field, ("position", np.int64)], align=True)
    jobs = [(*own, terms, query) for own in zip(table.blocks, theirs, strict=True)]
    queries = flatten(stage.map("encode", _encode, jobs))
    count = exchange.count(queries)
    batches = seal.batched(stage, "gather", queries, query, len(blocks))
    found = stage.map(
        "compare", _compare, [(*b, own, terms, query) for b in blocks for own in batches]
    )
    each = len(batches)
    by_block = [(flatten(found[n * each : (n + 1) * each]),) for n in range(len(blocks))]
    matches, rows = zip(*stage.map("choose", _choose, by_block), strict=True)
    return Matched(list(matches), list(rows), table.rows - count)


def by_values(
    stage: Stage,
    table: Table,
    columns: dict[int, list[Column]],
    form: KeyForm,
    naming: lookup.Naming,
    sources: Sequence[Source],
) -> Matched:
    files = [source.files for source in sources]
    to = lookup.plan(stage.budget, files, table.rows * len(columns))
    offers = [(block, columns, form, naming, to) for block in table.blocks]
    spills, filled = zip(*stage.map("offer", _offer, offers), strict=True)
    known = lookup.look_up(stage, files, naming, to, flatten(spills))
    jobs = ((own.block, own.files, naming, k) for own, k in zip(sources, known, strict=True))
    matches, rows = zip(*stage.map("choose", _with_value, jobs), strict=True)
    return Matched(list(matches), list(rows), keys=sorted({*flatten(filled)}))


def _best(*parts: Records) -> Records:
    """For each row, the most similar match, and then the first."""
    own = np.concatenate(parts)
    own = own.take(np.lexsort((own["theirs"], own["key"], -own["similarity"], own["row"])))
    return own.compress(run_flags(own["row"]))


def _kept(task: Task, matches: Records) -> tuple[list[Parcel], list[Parcel]]:
    rows = matches["row"].astype(INDEX)
    return exchange.put(task.url("matches"), matches), exchange.put(task.url("rows"), rows)


def _encode(
    task: Task, block: Block, theirs: Vectors, terms: Terms, query: np.dtype[np.void]
) -> list[Parcel]:
    parcels = []
    for start, stored in theirs.chunks(task.budget.task_bytes // (2 * query.itemsize)):
        codes, usable = terms.fit.coder().encode(stored)
        position = block.start + start + np.arange(len(codes))
        own = records(query, position=position, vector=stored, code=codes)
        parcels += exchange.put(task.url(start), own.compress(usable))
    return parcels


def _compare(
    task: Task,
    source: Source,
    coded: Coded,
    batch: Sequence[Parcel],
    terms: Terms,
    query: np.dtype[np.void],
) -> list[Parcel]:
    queries, best = exchange.load(batch, query), np.empty(0, MATCH)
    parts, bad = [best], source.load().bad
    for start, batches in seal.pairs_with(task, coded, terms, queries, bad, np.empty(0, INDEX)):
        for found in batches:
            theirs, similarity = queries["position"][found.b], found.similarity
            own = records(
                MATCH, row=start + found.a, theirs=theirs, similarity=similarity, key=BY_PAIR
            )
            best = _best(best, own)
        parts.append(best)
        best = best[:0]
    return exchange.put(task.url("matches"), np.concatenate(parts))


def _choose(task: Task, parcels: Sequence[Parcel]) -> tuple[list[Parcel], list[Parcel]]:
    best = np.empty(0, MATCH)
    for matches in exchange.stream(task, parcels, MATCH):
        best = _best(best, matches)
    return _kept(task, best)


def _offer(
    task: Task,
    block: Block,
    columns: dict[int, list[Column]],
    form: KeyForm,
    naming: lookup.Naming,
    to: Exchange,
) -> tuple[list[Spill], list[int]]:
    by_key = []
    for number, parts in columns.items():
        read = (
            [keys.read_part(f, part) for part in parts] for f in frames.frames(block, View(parts))
        )
        cells = list(map(pa.concat_arrays, zip(*read, strict=True)))
        by_key.append(keys.hashed(cells, parts, form, number, block.start))
    keyed = np.concatenate(by_key)
    sent = lookup.send(to, task.url("values"), naming.of(keyed), keyed["position"])
    return sent, np.unique(keyed["key"]).tolist()


def _with_value(
    task: Task, block: Block, files: RowFiles, naming: lookup.Naming, parcels: Sequence[Parcel]
) -> tuple[list[Parcel], list[Parcel]]:
    found = lookup.found(files, naming, parcels)
    rows = found["position"] - block.start
    return _kept(task, _best(records(MATCH, row=rows, theirs=found["theirs"], key=found["key"])))
