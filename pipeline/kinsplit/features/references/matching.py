"""The references stage: each row's match in one reference, if it has any."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.core.arrays import INDEX, Records, flatten, records, run_flags
from kinsplit.core.errors import InputError
from kinsplit.engine import Bucket, Executor, MapOutputs, Ranges, Shuffle, Task, stage
from kinsplit.stages.components import key_lookup
from kinsplit.stages.components.forest import BY_PAIR
from kinsplit.stages.components.key_lookup import KeySalts
from kinsplit.stages.constraints import Exclusion
from kinsplit.stages.cost_model import CostModel
from kinsplit.stages.ingest import unpacking
from kinsplit.stages.members import RowSource
from kinsplit.stages.neighbors.fit import Fit
from kinsplit.stages.seal import exact_scan
from kinsplit.stages.seal.exact_scan import Scan
from kinsplit.tables import frames, vectors
from kinsplit.tables.auxiliary import ReferenceTable, ReferenceVectors
from kinsplit.tables.columns import key_values
from kinsplit.tables.columns.definitions import Column
from kinsplit.tables.columns.key_values import KeyForm
from kinsplit.tables.frames import View
from kinsplit.tables.shards import Partition
from kinsplit.tables.vectors import Vectors

#: A row of a partition, and a position in the reference. `key` and `similarity` are as in a link.
MATCH = np.dtype(
    [("row", np.int64), ("theirs", np.int64), ("similarity", np.float64), ("key", np.int64)]
)
#: A task thins its matches out when it holds more than this, and twice what it had left last time.
_HELD_MATCHES = 2**16


class ReferenceMatches(NamedTuple):
    """The rows that match one reference."""

    #: For each partition: the best `MATCH` of each row that has one, and those rows as `INDEX`.
    matches: list[Ranges]
    rows: list[Ranges]
    bad_vectors: int = 0
    #: The keys that have a value in the reference.
    keys: Sequence[int] = ()

    @property
    def exclusion(self) -> Exclusion:
        """The constraint that excludes these rows."""
        return Exclusion("reference", self.rows)


def _estimate_vectors(model: CostModel, reference: ReferenceVectors) -> None:
    exact_scan.estimate(model, "references", reference.table.rows)


@stage("references", _estimate_vectors)
def match_vectors(
    executor: Executor,
    reference: ReferenceVectors,
    sources: Sequence[RowSource],
    fit: Fit,
    threshold: float,
) -> ReferenceMatches:
    """Find each row's most similar reference vector, if their cosine reaches `threshold`.

    The scan is exact: every usable reference vector is compared with every row, as in the seal.
    """
    _, table, embeddings = reference
    view = View([embeddings.column]) if embeddings.column else None
    matrices = unpacking.in_order(executor, table, embeddings, view).matrices
    theirs = vectors.by_partition(table, embeddings, matrices)
    scan = Scan.of(fit, threshold, theirs[0])
    jobs = [(partition.start, theirs[n], scan) for n, partition in enumerate(table.partitions)]
    queries = flatten(executor.map("encode", _encode, jobs))
    found = map(flatten, scan.run(executor, queries, sources, _compare))
    matches, rows = zip(*executor.each("choose", _choose, found), strict=True)
    bad_vectors = table.rows - len(Bucket(queries, scan.query))
    return ReferenceMatches(list(matches), list(rows), bad_vectors)


def _estimate_values(model: CostModel, reference: ReferenceTable) -> None:
    model.by_hash("references/join", model.key_values + reference.table.rows)


@stage("references", _estimate_values)
def match_values(
    executor: Executor,
    reference: ReferenceTable,
    sources: Sequence[RowSource],
    form: KeyForm,
    naming: KeySalts,
) -> ReferenceMatches:
    """Find the rows that share a key value with the reference.

    Raises `InputError` if the reference has no value of any key.
    """
    table, keys = reference.table, [source.files.keys for source in sources]
    to = key_lookup.by_value(executor.budget, keys, table.rows * len(reference.keys))
    listed = executor.each("build", _build, table.partitions, reference.keys, form, naming, to)
    outputs, filled = zip(*listed, strict=True)
    if not any(filled):
        raise InputError(f"{reference.what} has no value of any key, so it would exclude nothing.")
    known = key_lookup.look_up(executor, keys, naming, to, to.read(executor, "build", outputs))
    jobs = ((source, naming, bucket) for source, bucket in zip(sources, known, strict=True))
    matches, rows = zip(*executor.map("choose", _with_value, jobs), strict=True)
    return ReferenceMatches(list(matches), list(rows), keys=sorted({*flatten(filled)}))


def _best(*parts: Records) -> Records:
    """Return each row's most similar match. Ties go to the first key, then the first position."""
    found = np.concatenate(parts)
    order = np.lexsort((found["theirs"], found["key"], -found["similarity"], found["row"]))
    found = found.take(order)
    return found.compress(run_flags(found["row"]))


def _encode(task: Task, first_row: int, theirs: Vectors, scan: Scan) -> Ranges:
    written = []
    for start, stored in theirs.stream(0, theirs.rows, task.budget.task_bytes // 3):
        codes, usable = scan.fit.quantizer().encode(stored)
        position = first_row + start + np.arange(len(codes))
        queries = records(scan.query, position=position, vector=stored, code=codes)
        written += task.put(queries.compress(usable))
    return written


def _compare(task: Task, source: RowSource, batch: Bucket, scan: Scan) -> Ranges:
    queries, parts, held = batch.load(), [np.empty(0, MATCH)], 0
    for rows, index, similarity in scan.pairs(task, source, queries, source.load().bad):
        theirs = queries["position"][index]
        parts.append(records(MATCH, row=rows, theirs=theirs, similarity=similarity, key=BY_PAIR))
        if (held := held + len(rows)) > max(_HELD_MATCHES, len(parts[0])):
            parts, held = [_best(*parts)], 0
    return task.put(_best(*parts))


def _choose(task: Task, ranges: Ranges) -> tuple[Ranges, Ranges]:
    best = np.empty(0, MATCH)
    for matches in task.stream(ranges, MATCH):
        best = _best(best, matches)
    return task.put(best), task.put(best["row"].astype(INDEX))


def _build(
    task: Task,
    partition: Partition,
    keys: dict[int, list[Column]],
    form: KeyForm,
    naming: KeySalts,
    to: Shuffle,
) -> tuple[MapOutputs, list[int]]:
    """Shuffle a reference partition's key values. Also return the keys that have any."""
    by_key = []
    for number, parts in keys.items():
        batches = frames.frames(partition, View(parts))
        read = ([key_values.read_part(frame, part) for part in parts] for frame in batches)
        cells = list(map(pa.concat_arrays, zip(*read, strict=True)))
        by_key.append(key_values.hashed(cells, parts, form, number, partition.start))
    keyed = np.concatenate(by_key)
    values = key_lookup.distinct(naming.of(keyed), keyed["position"])
    return to.write(task, values), np.unique(keyed["key"]).tolist()


def _with_value(
    task: Task, source: RowSource, naming: KeySalts, bucket: Bucket
) -> tuple[Ranges, Ranges]:
    found = key_lookup.matching_rows(source.files.keys, naming, bucket)
    rows = found["position"] - source.start
    best = _best(records(MATCH, row=rows, theirs=found["theirs"], key=found["key"]))
    return task.put(best), task.put(best["row"].astype(INDEX))
