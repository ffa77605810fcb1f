"""The judge stage: how each held-out row leaks, if it does, and to which row."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from kinsplit.config.inspections import Audit
from kinsplit.core.arrays import Records, flatten, records, run_flags
from kinsplit.core.counts import added_counts
from kinsplit.core.schema import SPLITS
from kinsplit.engine import Bucket, Executor, Ranges, Task, stage
from kinsplit.pipelines.audit import shared_values
from kinsplit.pipelines.audit.comparison import TIE, Comparison, SealOptions
from kinsplit.pipelines.audit.given_sets import SETS, GivenSets, splits_of
from kinsplit.pipelines.audit.shared_values import BY_GROUP, GroupSums
from kinsplit.results.report import Balance, Coverage
from kinsplit.stages.bounds import is_held_out
from kinsplit.stages.components.forest import BY_PAIR, LINK
from kinsplit.stages.members import MemberSource
from kinsplit.stages.publish import class_balance, coverage, overview
from kinsplit.tables.columns.times import UNDATED
from kinsplit.tables.corpus import Corpus

WAYS = ("by_pair", "by_key", "by_chain", "by_time")
#: A leaking row `a`, and its closest partner `b`, which is -1 if only its time leaks.
LEAK = np.dtype([("link", LINK), *((way, bool) for way in WAYS)])


class LeakCounts(NamedTuple):
    """The leaking rows, and the statistics of each set that the report needs."""

    #: For each partition, its `LEAK` records.
    leaks: list[Ranges]
    #: The `LINK` records of the leaks that come from similar vectors.
    pairs: Ranges
    #: Numbers of rows, by set and by a property that `_judge` lists, as in "test by_pair".
    rows: dict[str, int]
    #: For each split, the rows in `pairs` by hundredths of the cosine.
    pair_counts: list[list[int]]
    sums: GroupSums
    balance: dict[str, Balance]
    coverage: dict[str, Coverage]


class _Terms(NamedTuple):
    #: For each split, the last time of the earlier sets.
    last_times: list[int]
    job: Audit
    options: SealOptions | None


class _PartitionLeaks(NamedTuple):
    leaks: Ranges
    pairs: Ranges
    rows: dict[str, int]
    pair_counts: list[list[int]]
    tally_url: str
    coverage: dict[str, Coverage]


@stage("judge")
def count_leaks(
    executor: Executor,
    job: Audit,
    corpus: Corpus,
    given: GivenSets,
    compared: Comparison,
    known_links: Ranges,
) -> LeakCounts:
    """Find each held-out row that leaks, in which of the `WAYS`, and its closest partner.

    A row leaks if a pair, a key or a chain of those ties it to a row of an earlier set, or if its
    time is not after all the times of the earlier sets.
    """
    ends = [given.times.get(name, (UNDATED, UNDATED))[1] for name in SPLITS]
    last_times = [max(ends[:n], default=UNDATED) for n in range(len(SPLITS))]
    sources, terms = compared.sources, _Terms(last_times, job, compared.options)
    links = known_links + flatten(compared.links)
    direct = shared_values.direct_ties(executor, sources, flatten(compared.ties), links)
    values, sums = shared_values.earliest(executor, sources)
    jobs = ((*inputs, terms) for inputs in zip(sources, direct, values, strict=True))
    parts = executor.map("judge", _judge, jobs)
    return LeakCounts(
        [part.leaks for part in parts],
        flatten(part.pairs for part in parts),
        added_counts(part.rows for part in parts),
        np.sum([part.pair_counts for part in parts], axis=0).tolist(),
        sums,
        class_balance.balances(executor, job, corpus, [part.tally_url for part in parts]),
        coverage.by_set([part.coverage for part in parts]),
    )


def _closest(ties: Records, keys: int) -> Records:
    """Keep each row's best tie: its most similar pair, else a known pair, a key or a group."""
    rank = np.select([ties["key"] == BY_PAIR, ties["key"] >= keys, ties["key"] >= 0], [0, 1, 2], 3)
    nearness = -np.nan_to_num(ties["similarity"])
    ties = ties.take(np.lexsort((ties["key"], ties["partner"], nearness, rank, ties["position"])))
    return ties.compress(run_flags(ties["position"]))


def _judge(
    task: Task, source: MemberSource, direct: Bucket, values: Bucket, terms: _Terms
) -> _PartitionLeaks:
    rows, start = source.load(), source.start
    split, best = splits_of(rows), np.empty(0, TIE)
    # A tie's `key` numbers the --group-by keys first, and then the tables of --pairs.
    is_held, keys = is_held_out(split), len(terms.job.group_by)
    by_pair, by_key, has_duplicate = np.zeros((3, len(split)), bool)
    shared = [shared_values.ties_by_value(source, rows, values)]
    for ties in chain(direct.stream(task), shared):
        index, key = ties["position"] - start, ties["key"]
        is_pair = (key == BY_PAIR) | (key >= keys)
        has_duplicate[index[is_pair & (ties["partner_split"] == split[index])]] = True
        is_leak = is_held[index] & (ties["partner_split"] < split[index])
        by_pair[index[is_leak & is_pair]] = True
        by_key[index[is_leak & ~is_pair & (key != BY_GROUP)]] = True
        best = _closest(np.concatenate([best, ties.compress(is_leak)]), keys)
    by_chain = is_held & (rows.group_mark < split) & ~by_pair & ~by_key
    by_time = is_held & (rows.time != UNDATED) & (rows.time <= np.array(terms.last_times)[split])
    ways = dict(zip(WAYS, (by_pair, by_key, by_chain, by_time), strict=True))
    leaks = by_pair | by_key | by_chain | by_time

    links = records(LINK, a=source.partition.positions, b=-1, similarity=np.nan, key=BY_GROUP)
    at = best["position"] - start
    links["b"][at], links["similarity"][at] = best["partner"], best["similarity"]
    links["key"][at] = best["key"]
    is_sampled = terms.options.is_sampled(rows) if terms.options else is_held
    masks = ways | {"rows": leaks, "duplicates": has_duplicate, "bad": rows.bad}
    masks |= {"unlabelled": ~rows.labelled, "undated": rows.time == UNDATED}
    masks |= {"sampled": is_sampled, "sampled_leaks": is_sampled & leaks}
    sets = {name: split == code for code, name in enumerate(SETS)}
    return _PartitionLeaks(
        task.put(records(LEAK, link=links, **ways).compress(leaks)),
        task.put(links.compress(links["key"] == BY_PAIR)),
        {f"{s} {what}": int(np.sum(sets[s] & masks[what])) for s in sets for what in masks},
        [overview.pair_counts(links.compress(in_set)).tolist() for in_set in sets.values()],
        class_balance.write(task.url("tally"), rows, source.files.load_values(), sets),
        coverage.count(terms.job, rows, source.keyed(), start, sets),
    )
