"""The link files: the spanning forest that explains every group."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from kinsplit.arrays import INDEX, Ints
from kinsplit.groups.forest import BY_PAIR
from kinsplit.output import check_ties, manifest
from kinsplit.output.check_ties import Sent
from kinsplit.output.files import Staged
from kinsplit.output.manifest import Private
from kinsplit.reading.shards import Block, Table
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Task

_SHARDS = TypeAdapter(tuple[list[str], list[int]])
#: Links in a file. Fixed, so that the files do not depend on the workers' memory.
_FILE_LINKS = 2**19


def write_shards(url: str, corpus: Table) -> str:
    """Store the shards' names and first positions, which every task needs."""
    names = [shard.name for shard in corpus.shards]
    scratch.write(url, _SHARDS.dump_json((names, corpus.starts.tolist())))
    return url


def read_shards(url: str) -> tuple[pa.Array, Ints]:
    names, starts = _SHARDS.validate_json(bytes(scratch.read(url)))
    return pa.array(names, pa.large_string()), np.array(starts)


def located(shards: tuple[pa.Array, Ints], positions: Ints) -> tuple[pa.Array, pa.Array]:
    """Each position's shard, and its row there."""
    names, starts = shards
    shard = np.searchsorted(starts, positions, "right") - 1
    return names.take(shard), pa.array(positions - starts[shard])


def write_block(
    task: Task,
    block: Block,
    parcels: Sequence[Parcel],
    sent: Sent,
    shards_url: str,
    keys: Sequence[str],
    output: str,
) -> tuple[list[Staged], list[Private], int]:
    """Check the links that end in a block, and write those of the forest. Returns their number.

    A link gives its rows' places and group, so one with a hidden row goes to the vault.
    """
    shards = read_shards(shards_url)
    groups = scratch.read_array(sent.groups_url, np.dtype(np.int64))
    hidden = block.start + exchange.load(sent.hidden, INDEX)
    batches = list(exchange.batches(parcels, _FILE_LINKS))
    files, private, count = [], [], 0
    for number, batch in enumerate(batches if batches or block.number else [[]]):
        ends = check_ties.checked_links(exchange.load(batch, check_ties.END), groups, block.start)
        ends = ends.take(np.argsort(ends["group"], kind="stable"))
        links, columns = ends["link"], {"group": pa.array(ends["group"])}
        for end in "ab":
            columns[f"shard_{end}"], columns[f"row_{end}"] = located(shards, links[end])
        by_pair = links["key"] == BY_PAIR
        columns["similarity"] = pa.array(links["similarity"].copy(), mask=~by_pair)
        columns["key"] = pa.array(keys, pa.string()).take(
            pa.array(links["key"].copy(), mask=by_pair)
        )
        path = f"links/part-{block.number:05}-{number:03}.parquet"
        is_hidden = ends["is_hidden"] | np.isin(links["b"], hidden)
        shown, aside = manifest.set_aside(task, f"_{path}", pa.table(columns), is_hidden)
        files.append(manifest.write_parquet(task, output, path, shown))
        private += aside
        count += len(ends)
    return files, private, count
