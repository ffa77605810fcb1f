"""Counting the classes in each split, and comparing their shares with the corpus's."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Mask, greatest
from kinsplit.assignment.rules import SPLITS
from kinsplit.errors import InputError
from kinsplit.groups.members import Members
from kinsplit.job import Job
from kinsplit.reading.canonical import alike_pairs
from kinsplit.reading.classes import Kind, exploded
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.values import shown
from kinsplit.report import Balance, ClassRows
from kinsplit.runtime import scratch
from kinsplit.runtime.tasks import Stage

_KEYS = ["column", "value"]
_EXTREMES = {"least_group": "min", "greatest_group": "max"}
_LISTED_CLASSES = 1000
_EXAMPLES = 5
#: With a vault, the part whose labels are in the manifests.
SHOWN = "shown"


def write(url: str, rows: Members, values: pa.Table, parts: dict[str, Mask]) -> str:
    """Store the labelled rows of each part of a block, summed by class."""
    parts = {"corpus": rows.labelled, **parts}
    labelled, tables = np.flatnonzero(rows.labelled), []
    for n in range(rows.classes.shape[1]):
        own, classes, index = exploded(values[f"class_{n}"].combine_chunks().take(labelled))
        own = labelled[own]
        groups, masks = rows.group[own], {name: mask[own] for name, mask in parts.items()}
        count = len(classes)
        sums = {name: np.bincount(index[mask], None, count) for name, mask in masks.items()}
        ends = (-greatest(index, -groups, count), greatest(index, groups, count))
        sums |= zip(_EXTREMES, ends, strict=True)
        tables.append(pa.table({"column": np.full(count, n), "value": classes, **sums}))
    if tables:
        scratch.write_table(url, combine(tables))
    return url


def combine(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    # Tables that came over the network are unaligned, which Arrow's grouping complains of.
    table = table.take(np.arange(len(table)))
    names = table.column_names[len(_KEYS) :]
    how = [(name, _EXTREMES.get(name, "sum")) for name in names]
    summed = table.group_by(_KEYS, use_threads=False).aggregate(how)
    return summed.select([*_KEYS, *map("_".join, how)]).rename_columns([*_KEYS, *names])


def balances(stage: Stage, job: Job, corpus: Corpus, urls: Sequence[str]) -> dict[str, Balance]:
    """From what `write` stored."""
    if not job.class_columns:
        return {}
    kinds = [own.kind for own in corpus.recipe.classes]
    tally = stage.fold("tally", scratch.read_table, [(url,) for url in urls], combine)
    tally = tally.sort_by([("corpus", "descending"), ("value", "ascending")])
    return {
        name: _balance(job, name, kinds[n], tally.filter(pc.equal(tally["column"], n)))
        for n, name in enumerate(job.class_columns)
    }


def _names(values: pa.ChunkedArray, most: int) -> list[str | None]:
    return [v and shown(v) for v in values[:most].to_pylist()]


def _balance(job: Job, column: str, kind: Kind, tally: pa.Table) -> Balance:
    if not len(tally):
        raise InputError(f"No row has a value of {job.label or column!r}. Check --label.")
    own = _described(job, column, kind, tally)
    if SHOWN not in tally.column_names:
        return own
    # No count by class may rest on a hidden label, nor the name or the rank of a class.
    public = [
        n for n in tally.column_names if n in ("train", "validation") or n.startswith("fold_")
    ]
    shown = tally.filter(pc.greater(tally[SHOWN], 0)).select([*_KEYS, *_EXTREMES, SHOWN, *public])
    shown = shown.rename_columns({SHOWN: "corpus"})
    shown = shown.sort_by([("corpus", "descending"), ("value", "ascending")])
    rest = _described(job, column, kind, shown, has_minimum=False)
    fields = own.model_dump(include={"missing", "class_count", "below_minimum"})
    examples = {name: rest.missing_examples.get(name, []) for name in own.missing}
    # An exact distance would give away the counts of two classes.
    rough = {name: math.ceil(100 * own.distance[name]) / 100 for name in own.missing}
    return rest.model_copy(update=fields | {"missing_examples": examples, "distance": rough})


def _described(
    job: Job, column: str, kind: Kind, tally: pa.Table, *, has_minimum: bool = True
) -> Balance:
    parts = [name for name in tally.column_names if name not in (*_KEYS, *_EXTREMES, SHOWN)]
    counts = {name: tally[name].to_numpy() for name in parts}
    shares = {name: rows / rows.sum() for name, rows in counts.items() if rows.any()}
    corpus, values = shares.pop("corpus", np.empty(0)), tally["value"]
    missing = {name: values.filter(counts[name] == 0) for name in SPLITS if name in shares}
    single = values.filter(pc.equal(*(tally[name] for name in _EXTREMES)))
    named = values.drop_null().combine_chunks()
    alike = alike_pairs(named)
    least = job.min_per_class if column == job.label and has_minimum else None
    return Balance(
        alike_classes=len(alike),
        alike_examples=[
            (shown(named[a].as_py()), shown(named[b].as_py())) for a, b in alike[:_EXAMPLES]
        ],
        kind=kind,
        stratified=column in job.balanced_columns,
        below_minimum={name: int(np.sum(counts[name] < least)) for name in job.drawn_sets if least},
        class_count=len(tally),
        totals={name: int(rows.sum()) for name, rows in counts.items()},
        distance={name: float(np.abs(own - corpus).sum() / 2) for name, own in shares.items()},
        missing={name: len(own) for name, own in missing.items()},
        missing_examples={name: _names(own, _EXAMPLES) for name, own in missing.items()},
        single_group_classes=len(single),
        single_group_examples=_names(single, _EXAMPLES),
        classes=[
            ClassRows(value=value, rows={name: int(rows[n]) for name, rows in counts.items()})
            for n, value in enumerate(_names(values, _LISTED_CLASSES))
        ],
    )
