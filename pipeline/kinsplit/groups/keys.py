"""The keys stage: link rows whose values for a key have the same 128-bit hash."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Ints, Records, first_equal, totals
from kinsplit.groups import forest
from kinsplit.reading.keys import KEYED
from kinsplit.reading.row_files import RowFiles
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Stage, Task

#: A value with more of the rows than this may be a placeholder.
COMMON_SHARE = 0.05
#: Two keys draw on one pool if they share this many text values, and this part of the fewer.
_POOLED_VALUES, _POOLED_SHARE = 3, 0.05
_EXAMPLES = 3


class Value(NamedTuple):
    """A value of a key, given by a row that has it and by its `spelling` there."""

    key: int
    position: int
    spelling: int


class Common(NamedTuple):
    rows: int
    value: Value


class Respelled(NamedTuple):
    """The spellings of a key's values that are tied to another spelling."""

    key: int
    spellings: int
    examples: list[tuple[Value, Value]]


class Overlap(NamedTuple):
    """The text values that two keys both have, in different rows."""

    keys: tuple[int, int]
    values: int
    example: Value


class Keyed(NamedTuple):
    links: Sequence[Parcel] = ()
    common: Sequence[Common] = ()
    respelled: Sequence[Respelled] = ()
    overlaps: Sequence[Overlap] = ()


def first_with_value(keyed: Records) -> Ints:
    """For each record, the index of the first with the same `key` and `hash`."""
    return first_equal(keyed["key"], keyed["hash"][:, 1], keyed["hash"][:, 0])


def _first_with_spelling(keyed: Records) -> Ints:
    return first_equal(keyed["key"], *keyed["hash"].T, keyed["spelling"])


def _tie(keyed: Records, first: Ints) -> tuple[Records, Records]:
    """The records that are their own `first`, and links from those to the others."""
    is_first = first == np.arange(len(first))
    others, heads = keyed.compress(~is_first), keyed.compress(is_first)
    links = forest.key_links(keyed["position"][first[~is_first]], others["position"], others["key"])
    heads["rows"] = totals(first, keyed["rows"], len(first))[is_first]
    return heads, links


def link_keys(stage: Stage, blocks: Sequence[RowFiles], rows: int) -> Keyed:
    values = sum(exchange.count(files.keys) for files in blocks)
    by_value = Exchange(KEYED, stage.budget.parts(values * KEYED.itemsize), stage.budget.fan_out)
    local = stage.map("within", _within_block, [(files.keys, by_value) for files in blocks])
    buckets = by_value.deliver(stage, "values", exchange.flatten(spills for _, spills in local))
    jobs = [(parcels, rows) for parcels in buckets]
    across, text_values = zip(*stage.map("across", _across_blocks, jobs), strict=True)
    links = exchange.flatten([*(own for own, _ in local), *(own.links for own in across)])
    respelled: dict[int, Respelled] = {}
    for key, count, examples in exchange.flatten(own.respelled for own in across):
        _, before, earlier = respelled.get(key, Respelled(key, 0, []))
        respelled[key] = Respelled(key, before + count, sorted(earlier + examples)[:_EXAMPLES])
    common = sorted(exchange.flatten(own.common for own in across), reverse=True)
    overlaps = exchange.flatten(own.overlaps for own in across)
    pooled = _pooled(overlaps, sum(map(Counter, text_values), Counter[int]()))
    return Keyed(links, common, sorted(respelled.values()), pooled)


def _pooled(overlaps: Sequence[Overlap], text_values: Counter[int]) -> list[Overlap]:
    """The buckets' overlaps added up, without those that a few placeholders explain."""
    whole: dict[tuple[int, int], Overlap] = {}
    for keys, count, example in overlaps:
        _, before, earlier = whole.get(keys, Overlap(keys, 0, example))
        whole[keys] = Overlap(keys, before + count, min(earlier, example))
    return [
        overlap
        for keys, overlap in sorted(whole.items())
        if overlap.values >= max(_POOLED_VALUES, _POOLED_SHARE * min(text_values[k] for k in keys))
    ]


def _within_block(
    task: Task, keys: Sequence[Parcel], by_value: Exchange
) -> tuple[list[Parcel], list[Spill]]:
    # A spelling goes out once from each block, so even one that most rows have swamps no bucket.
    keyed = exchange.load(keys, KEYED)
    heads, links = _tie(keyed, _first_with_spelling(keyed))
    heads["bucket"] = heads["hash"][:, 0] % by_value.buckets
    return exchange.put(task.url("links"), links), by_value.send(task.url("values"), heads)


def _across_blocks(
    task: Task, parcels: Sequence[Parcel], rows: int
) -> tuple[Keyed, dict[int, int]]:
    """Also returns how many text values each key has here."""
    keyed = exchange.load(parcels, KEYED)
    first = first_with_value(keyed)
    heads, links = _tie(keyed, first)
    large = heads.compress(heads["rows"] > max(1, COMMON_SHARE * rows))
    common = list(map(Common, large["rows"].tolist(), _as_values(large)))
    texts = heads.compress(heads["is_text"])
    parcels = exchange.put(task.url("links"), links)
    found = Keyed(parcels, common, _respelled(keyed, first), _overlaps(texts))
    return found, dict(enumerate(np.bincount(texts["key"]).tolist()))


def _as_values(keyed: Records) -> list[Value]:
    return [Value(*fields) for fields in keyed[list(Value._fields)].tolist()]


def _respelled(keyed: Records, first: Ints) -> list[Respelled]:
    others = np.flatnonzero(keyed["spelling"] != keyed["spelling"][first])
    others = others[_first_with_spelling(keyed.take(others)) == np.arange(len(others))]
    found = []
    for key in np.unique(keyed["key"][others]).tolist():
        of_key = others[keyed["key"][others] == key]
        shown = of_key[np.argsort(keyed["position"][first[of_key]], kind="stable")[:_EXAMPLES]]
        examples = zip(_as_values(keyed[first[shown]]), _as_values(keyed[shown]), strict=True)
        found.append(Respelled(key, len(of_key), list(examples)))
    return found


def _overlaps(texts: Records) -> list[Overlap]:
    """`texts` has one record for each text value of each key."""
    if len(np.unique(texts["key"])) < 2:
        return []
    texts = texts.take(np.lexsort((texts["position"], texts["key"])))
    first = texts.take(first_equal(*texts["hash"].T))
    # A column that repeats another in the same row ties nothing more.
    shared = np.flatnonzero(first["position"] != texts["position"])
    keys = np.stack([first["key"][shared], texts["key"][shared]], axis=1)
    pairs, index, counts = np.unique(keys, axis=0, return_index=True, return_counts=True)
    examples = _as_values(texts[shared[index]])
    return list(map(Overlap, map(tuple, pairs.tolist()), counts.tolist(), examples))
