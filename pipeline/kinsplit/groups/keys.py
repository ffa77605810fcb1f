"""The keys stage: link rows whose values for a key have the same 128-bit hash."""

from collections.abc import Sequence

import numpy as np

from kinsplit.arrays import Ints, Records, run_heads
from kinsplit.groups import forest
from kinsplit.reading.rows import HASHED, RowFiles
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Stage, Task


def first_with_value(keyed: Records) -> Ints:
    """For each record, the index of the first with the same `key` and `hash`."""
    columns = (keyed["key"], keyed["hash"][:, 1], keyed["hash"][:, 0])
    order = np.lexsort(columns)
    first = np.empty(len(order), np.int64)
    first[order] = order[run_heads(*(column[order] for column in columns))]
    return first


def _tie(keyed: Records) -> tuple[Records, Records]:
    """One record for each value, and links from it to the others."""
    first = first_with_value(keyed)
    is_first = first == np.arange(len(first))
    others = keyed[~is_first]
    links = forest.key_links(keyed["position"][first[~is_first]], others["position"], others["key"])
    return keyed[is_first], links


def link_keys(stage: Stage, blocks: Sequence[RowFiles]) -> list[Parcel]:
    values = sum(exchange.count(files.keys) for files in blocks)
    by_value = Exchange(HASHED, stage.budget.parts(values * HASHED.itemsize), stage.budget.fan_out)
    local = stage.map("within", _within_block, [(files.keys, by_value) for files in blocks])
    buckets = by_value.deliver(stage, "values", exchange.flatten(spills for _, spills in local))
    across = stage.map("across", _across_blocks, [(parcels,) for parcels in buckets])
    return exchange.flatten([*(links for links, _ in local), *across])


def _within_block(
    task: Task, keys: Sequence[Parcel], by_value: Exchange
) -> tuple[list[Parcel], list[Spill]]:
    # A value goes out once from each block, so even one that most rows have swamps no bucket.
    heads, links = _tie(exchange.load(keys, HASHED))
    heads["bucket"] = heads["hash"][:, 0] % by_value.buckets
    return exchange.put(task.url("links"), links), by_value.send(task.url("values"), heads)


def _across_blocks(task: Task, parcels: Sequence[Parcel]) -> list[Parcel]:
    return exchange.put(task.url("links"), _tie(exchange.load(parcels, HASHED))[1])
