"""The judge stage: how each held-out row leaks, if it does, and to which row."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Ints, Mask, Records, records, run_flags
from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.auditing import sharing
from kinsplit.auditing.comparing import TIE, Scrutiny
from kinsplit.auditing.given import Given, splits_of
from kinsplit.auditing.sharing import BY_GROUP, GroupSums
from kinsplit.groups.forest import BY_PAIR, LINK
from kinsplit.groups.members import Grouped
from kinsplit.groups.past import is_held_out
from kinsplit.inspections import Audit
from kinsplit.output import coverage, overview, tallies
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.keys import KEYED
from kinsplit.reading.times import UNDATED
from kinsplit.report import Balance, Coverage
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel, flatten
from kinsplit.runtime.tasks import Stage, Task

WAYS = ("by_pair", "by_key", "by_chain", "by_time")
#: A leaking row `a`, and its closest partner `b`, which is -1 if only its time leaks.
LEAK = np.dtype([("link", LINK), *((way, bool) for way in WAYS)])


class Judged(NamedTuple):
    #: For each block, its `LEAK` records.
    leaks: list[list[Parcel]]
    #: The links of those that vectors make.
    pairs: list[Parcel]
    #: Rows by split and by what is counted, as in "test by_pair".
    counts: dict[str, int]
    #: For each split, the rows in `pairs` by hundredths of the cosine.
    pair_counts: list[list[int]]
    sums: GroupSums
    balance: dict[str, Balance]
    coverage: dict[str, Coverage]


class _Terms(NamedTuple):
    #: For each split, the last time of the earlier sets.
    last_times: list[int]
    job: Audit
    scrutiny: Scrutiny | None


class _Block(NamedTuple):
    leaks: list[Parcel]
    pairs: list[Parcel]
    counts: dict[str, int]
    pair_counts: list[list[int]]
    tally_url: str
    coverage: dict[str, Coverage]


def judge(
    stage: Stage,
    job: Audit,
    corpus: Corpus,
    given: Given,
    blocks: Sequence[Grouped],
    scrutiny: Scrutiny | None,
    ties: Sequence[Parcel],
    links: Sequence[Parcel],
) -> Judged:
    """`ties` are from the seal, and `links` are any further pairs."""
    ends = [given.times.get(name, (UNDATED, UNDATED))[1] for name in SPLITS]
    last_times = [max(ends[:n], default=UNDATED) for n in range(len(SPLITS))]
    terms = _Terms(last_times, job, scrutiny)
    direct, (values, sums) = (
        sharing.deliver_ties(stage, blocks, ties, links),
        sharing.earliest(stage, blocks),
    )
    jobs = ((*own, terms) for own in zip(blocks, direct, values, strict=True))
    found = stage.map("judge", _judge, jobs)
    counts: Counter[str] = Counter()
    for own in found:
        counts.update(own.counts)
    return Judged(
        [own.leaks for own in found],
        flatten(own.pairs for own in found),
        dict(counts),
        np.sum([own.pair_counts for own in found], axis=0).tolist(),
        sums,
        tallies.balances(stage, job, corpus, [own.tally_url for own in found]),
        coverage.by_set([own.coverage for own in found]),
    )


def _closest(ties: Records, keys: int) -> Records:
    """For each row: the most similar pair, else a known pair, a key or a group, in that order."""
    rank = np.select([ties["key"] == BY_PAIR, ties["key"] >= keys, ties["key"] >= 0], [0, 1, 2], 3)
    nearness = -np.nan_to_num(ties["similarity"])
    ties = ties.take(np.lexsort((ties["key"], ties["partner"], nearness, rank, ties["position"])))
    return ties.compress(run_flags(ties["position"]))


def _judge(
    task: Task, block: Grouped, direct: Sequence[Parcel], values: Sequence[Parcel], terms: _Terms
) -> _Block:
    rows, start = block.load(), block.source.block.start
    split, best = splits_of(rows), np.empty(0, TIE)
    # Later numbers than those of the keys are those of --pairs.
    is_held, keys = is_held_out(split), len(terms.job.group_by)
    by_pair, by_key, has_twin = np.zeros((3, len(split)), bool)
    shared = [sharing.ties_by_value(block, rows, values)]
    for ties in chain(exchange.stream(task, direct, TIE), shared):
        own, key = ties["position"] - start, ties["key"]
        is_pair = (key == BY_PAIR) | (key >= keys)
        has_twin[own[is_pair & (ties["partner_split"] == split[own])]] = True
        is_leak = is_held[own] & (ties["partner_split"] < split[own])
        by_pair[own[is_leak & is_pair]] = True
        by_key[own[is_leak & ~is_pair & (key != BY_GROUP)]] = True
        best = _closest(np.concatenate([best, ties.compress(is_leak)]), keys)
    by_chain = is_held & (rows.group_mark < split) & ~by_pair & ~by_key
    by_time = is_held & (rows.time != UNDATED) & (rows.time <= np.array(terms.last_times)[split])
    ways = dict(zip(WAYS, (by_pair, by_key, by_chain, by_time), strict=True))
    leaks = by_pair | by_key | by_chain | by_time

    links = records(LINK, a=block.source.block.positions, b=-1, similarity=np.nan, key=BY_GROUP)
    at = best["position"] - start
    links["b"][at], links["similarity"][at] = best["partner"], best["similarity"]
    links["key"][at] = best["key"]
    is_sampled = terms.scrutiny.is_sampled(rows) if terms.scrutiny else is_held
    counted: dict[str, Mask] = ways | {"rows": leaks, "duplicates": has_twin, "bad": rows.bad}
    counted |= {"unlabelled": ~rows.labelled, "undated": rows.time == UNDATED}
    counted |= {"sampled": is_sampled, "sampled_leaks": is_sampled & leaks}
    parts = {name: split == code for code, name in enumerate(SPLITS[:EXCLUDED])}
    by_split: list[Ints] = [overview.pair_counts(links.compress(own)) for own in parts.values()]
    return _Block(
        exchange.put(task.url("leaks"), records(LEAK, link=links, **ways).compress(leaks)),
        exchange.put(task.url("pairs"), links.compress(links["key"] == BY_PAIR)),
        {
            f"{n} {what}": int(np.sum(p & m))
            for n, p in parts.items()
            for what, m in counted.items()
        },
        [own.tolist() for own in by_split],
        tallies.write(task.url("tally"), rows, block.source.files.load_values(), parts),
        coverage.count(
            terms.job, rows, exchange.load(block.source.files.keys, KEYED), start, parts
        ),
    )
