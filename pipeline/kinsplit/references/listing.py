"""The match files: for each row and reference that match, where in the reference."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinsplit.groups.forest import BY_PAIR
from kinsplit.groups.members import Grouped
from kinsplit.output import links, manifest
from kinsplit.output.examples import Placing
from kinsplit.output.files import Staged
from kinsplit.output.manifest import Private
from kinsplit.reading.shards import Table
from kinsplit.references.finding import MATCH, Matched
from kinsplit.report import Reference
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage, Task


class Compared(NamedTuple):
    name: str
    table: Table
    matched: Matched

    def figures(self, keys: Sequence[str]) -> Reference:
        return Reference(
            name=self.name,
            rows=self.table.rows,
            matched_rows=self.matched.matched_rows,
            bad_vectors=self.matched.bad_vectors,
            keys=[keys[number] for number in self.matched.keys],
        )


class _Names(NamedTuple):
    output: str
    keys: Sequence[str]
    shards_url: str
    #: Each reference's name, and the URL of its shards' names.
    references: list[tuple[str, str]]


def write(
    stage: Stage,
    output: str,
    keys: Sequence[str],
    corpus: Table,
    blocks: Sequence[Grouped],
    references: Sequence[Compared],
    place: Placing,
) -> tuple[list[Staged], list[Private]]:
    """The matches of hidden rows give their places, and so go to the vault."""
    theirs = [
        (own.name, links.write_shards(stage.url(f"shards{n}"), own.table))
        for n, own in enumerate(references)
    ]
    names = _Names(output, keys, links.write_shards(stage.url("shards"), corpus), theirs)
    jobs = [
        (block, [own.matched.matches[n] for own in references], names, place)
        for n, block in enumerate(blocks)
    ]
    # The first block writes an empty file too, so that the folder can be opened.
    written = stage.map("matches", _write, [j for n, j in enumerate(jobs) if not n or any(j[1])])
    return [file for file, _ in written], exchange.flatten(private for _, private in written)


def _write(
    task: Task, block: Grouped, found: Sequence[list[Parcel]], names: _Names, place: Placing
) -> tuple[Staged, list[Private]]:
    source, is_hidden, hidden = block.source, place(block.load())[1], []
    ids, ours, tables = source.files.load_values()["id"], links.read_shards(names.shards_url), []
    for (name, shards_url), parcels in zip(names.references, found, strict=True):
        own = exchange.load(parcels, MATCH)
        hidden.append(is_hidden[own["row"]])
        by_pair, columns = own["key"] == BY_PAIR, {"id": ids.take(own["row"].copy())}
        columns["shard"], columns["row"] = links.located(ours, source.block.start + own["row"])
        columns["reference"] = pa.repeat(pa.scalar(name, pa.large_string()), len(own))
        theirs = links.located(links.read_shards(shards_url), own["theirs"])
        columns["reference_shard"], columns["reference_row"] = theirs
        columns["similarity"] = pa.array(own["similarity"].astype("f4"), mask=~by_pair)
        key = pa.array(own["key"].copy(), mask=by_pair)
        tables.append(pa.table(columns | {"key": pa.array(names.keys, pa.string()).take(key)}))
    path = f"matches/part-{source.block.number:05}.parquet"
    table = pa.concat_tables(tables)
    shown, private = manifest.set_aside(task, f"_{path}", table, np.concatenate(hidden))
    return manifest.write_parquet(task, names.output, path, shown), private
