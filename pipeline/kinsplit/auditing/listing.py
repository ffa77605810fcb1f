"""The leak files: each leaking row beside its closest partner."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Ints, find, records
from kinsplit.assignment.rules import SPLITS
from kinsplit.auditing.given import splits_of
from kinsplit.auditing.judging import LEAK, WAYS
from kinsplit.groups.forest import BY_PAIR
from kinsplit.groups.members import Grouped, Members
from kinsplit.output import manifest
from kinsplit.output.files import Staged
from kinsplit.runtime import exchange, table_exchange
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task

_WANTED = np.dtype([("position", np.int64), ("block", np.uint32), BUCKET])


def write(
    stage: Stage,
    output: str,
    keys: Sequence[str],
    blocks: Sequence[Grouped],
    leaks: Sequence[list[Parcel]],
) -> list[Staged]:
    """A block asks once for each partner, so one that many rows have swamps no task."""
    ask, reply = (
        Exchange(own, len(blocks), stage.budget.fan_out) for own in (_WANTED, table_exchange.FRAME)
    )
    jobs = [(n, own, blocks[0].source.block.stop, ask) for n, own in enumerate(leaks) if own]
    asked = ask.deliver(stage, "asked", flatten(stage.map("ask", _ask, jobs)))
    answers = ((block, own, reply) for block, own in zip(blocks, asked, strict=True) if own)
    told = reply.deliver(stage, "told", flatten(stage.map("answer", _answer, answers)))
    # The first block writes an empty file too, so that the folder can be opened.
    numbers = [n for n, own in enumerate(leaks) if own or not n]
    return stage.map(
        "write", _write, ((blocks[n], leaks[n], told[n], keys, output) for n in numbers)
    )


def _described(block: Grouped, members: Members) -> pa.Table:
    values = block.source.files.load_values()
    own = {"id": values["id"], "split": pa.array(SPLITS).take(splits_of(members))}
    return pa.table(own | manifest.describe_rows(block, members, values))


def _ask(
    task: Task, block: int, leaks: Sequence[Parcel], block_rows: int, to: Exchange
) -> list[Spill]:
    partners = np.unique(exchange.load(leaks, LEAK)["link"]["b"])
    partners = partners[partners >= 0]
    wanted = records(_WANTED, position=partners, block=block, bucket=partners // block_rows)
    return to.send(task.url("asked"), wanted)


def _answer(task: Task, block: Grouped, parcels: Sequence[Parcel], to: Exchange) -> list[Spill]:
    own = block.source.block
    table, spills = _described(block, block.load()).append_column("position", [own.positions]), []
    for number, batch in enumerate(exchange.batches(parcels, len(table))):
        wanted = exchange.load(batch, _WANTED)
        rows, buckets = table.take(wanted["position"] - own.start), wanted["block"].astype(np.int64)
        spills += table_exchange.send(to, task.url(number), rows, buckets)
    return spills


def _write(
    task: Task,
    block: Grouped,
    parcels: Sequence[Parcel],
    told: Sequence[Parcel],
    keys: Sequence[str],
    output: str,
) -> Staged:
    members, leaks = block.load(), exchange.load(parcels, LEAK)
    links, whole = leaks["link"], _described(block, members)
    rows: Ints = links["a"] - block.source.block.start
    empty = whole.schema.append(pa.field("position", pa.int64())).empty_table()
    theirs = pa.concat_tables([empty, *table_exchange.load(told)])
    index, is_found = find(theirs["position"].to_numpy(), links["b"])
    theirs = theirs.take(pa.array(index, mask=~is_found))
    columns = {name: whole[name].take(rows) for name in whole.column_names}
    columns |= {"group": members.group[rows], **{way: leaks[way].copy() for way in WAYS}}
    columns |= {f"partner_{name}": theirs[name] for name in whole.column_names}
    columns["similarity"] = pa.array(links["similarity"].copy(), mask=links["key"] != BY_PAIR)
    key = pa.array(links["key"].copy(), mask=links["key"] < 0)
    table = pa.table(columns | {"key": pa.array(keys, pa.string()).take(key)})
    path = f"leaks/part-{block.source.block.number:05}.parquet"
    return manifest.write_parquet(task, output, path, table)
