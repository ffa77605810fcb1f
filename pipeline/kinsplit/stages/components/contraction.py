"""Connected components of a graph of any size, by random-mate contraction (Reif, 1985).

In each round every node tosses a seeded coin, and each tail with a head among its neighbours is
merged into one. That removes a fixed share of the nodes whatever the graph's shape. When what is
left fits one task, union-find finishes, and the rounds are unwound to give every node its root.

Nodes are row positions, and are dealt out to as many owners as the edges need. A task holds only
one owner's nodes and streams the edges, so a node with millions of them is no harder.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.core.arrays import Array, Mask, Records, flatten, hash64, records, replace
from kinsplit.engine import Bucket, Budget, Executor, MapOutputs, Ranges, Shuffle, Task
from kinsplit.stages.components import forest
from kinsplit.stages.components.forest import LINK, LINK_FIELDS
from kinsplit.stages.cost_model import RECORD, CostModel
from kinsplit.stages.members import RowSource
from kinsplit.storage import scratch
from kinsplit.storage.scratch import RecordRange

#: A link, and the nodes that its ends have been merged into so far.
EDGE = np.dtype([("u", np.int64), ("v", np.int64), *LINK_FIELDS])
ROOTED = np.dtype([("node", np.int64), ("root", np.int64)])
#: The usual share of the edges that a round leaves.
_CONTRACTION = 0.6


class Components(NamedTuple):
    #: For each partition, `ROOTED` records of its rows that are not their own root.
    roots: list[Ranges]
    #: The links of a spanning forest.
    forest: Ranges
    rounds: int


class _Shuffles(NamedTuple):
    """Each sends its records to the owner of the node that it is named for."""

    u: Shuffle
    v: Shuffle
    node: Shuffle
    root: Shuffle

    @staticmethod
    def of(budget: Budget, edges: int) -> "_Shuffles":
        # With an odd number, links among every second or fourth row still reach all owners.
        by_u = Shuffle(EDGE, budget.parts(edges * EDGE.itemsize) | 1, budget.fan_out, "u")
        of_roots = (by_u.aligned(ROOTED, key) for key in ("node", "root"))
        return _Shuffles(by_u, by_u.aligned(EDGE, "v"), *of_roots)


class _Hooks(NamedTuple):
    edges: MapOutputs
    #: The merges, as `ROOTED` records: for the tails' owner, and sent to the heads' owners.
    tails: Ranges
    by_head: MapOutputs
    forest: Ranges


def estimate(model: CostModel) -> None:
    """Add the steps of `connect` to the model."""
    edges, max_edges = model.links, model.budget.records(EDGE)
    by = _Shuffles.of(model.budget, int(edges))
    if edges > max_edges:
        tasks = math.ceil(edges / max_edges)
        model.add("group/start", tasks, 1, 2, edges * 2 * RECORD, model.budget.task_bytes)
        tasks = math.ceil(edges / model.budget.records(ROOTED, copies=2))
        model.add("group/roots", tasks, 1, by.u.buckets, edges * RECORD)
    while edges > max_edges:
        model.shuffle("group/hook", by.u, edges, by.u.buckets, edges * RECORD, writes=4)
        model.shuffle("group/contract", by.v, edges, by.u.buckets, edges * RECORD)
        merged = edges * (1 - _CONTRACTION)
        model.shuffle("group/unwind", by.root, merged, by.u.buckets, merged * RECORD)
        edges *= _CONTRACTION
    model.add("group/finish", 1, 2, model.partitions, edges * 2 * RECORD, edges * EDGE.itemsize)


def connect(executor: Executor, links: Ranges, sources: Sequence[RowSource]) -> Components:
    """Return the connected components that `LINK` records make of the sources' rows."""
    home = Shuffle.by_position(executor.budget, ROOTED, sources, "node")
    if len(given := Bucket(links, LINK)) <= executor.budget.records(EDGE):
        found, spanning = executor.one("finish", _finish, given, home)
        return Components([b.ranges for b in home.read(executor, "roots", [found])], spanning, 0)
    roots, spanning, rounds = _in_rounds(executor, given)
    return Components([b.ranges for b in home.stored(executor, "roots", roots)], spanning, rounds)


def _in_rounds(executor: Executor, links: Bucket) -> tuple[Ranges, Ranges, int]:
    """Return all `ROOTED` records, the links of a spanning forest, and the number of rounds."""
    by, max_edges = _Shuffles.of(executor.budget, len(links)), executor.budget.records(EDGE)
    merges: list[list[MapOutputs]] = []
    spanning: Ranges = []
    outputs = executor.each("start", _start, links.batches(max_edges), by)
    while len(left := Bucket(_whole(outputs), EDGE)) > max_edges:
        turn = len(merges)
        by_u = by.u.read(executor, f"{turn}/u", outputs)
        hooks = executor.each(f"{turn}/hook", _hook, by_u, turn, by)
        merges.append([part.by_head for part in hooks])
        spanning += flatten(part.forest for part in hooks)
        by_v = by.v.read(executor, f"{turn}/v", (part.edges for part in hooks))
        moves = [(v, h.tails, turn + 1, by) for v, h in zip(by_v, hooks, strict=True) if v]
        outputs = executor.map(f"{turn}/contract", _contract, moves)
    found, last = executor.one("finish", _finish, left, by.node)
    written, known = [found], [bucket.ranges for bucket in by.node.read(executor, "last", [found])]
    for turn in reversed(range(len(merges))):
        by_head = by.root.read(executor, f"{turn}/heads", merges[turn])
        lookups = [(new, old, by) for new, old in zip(by_head, known, strict=True) if new]
        written += (outputs := executor.map(f"{turn}/unwind", _unwind, lookups))
        if turn:
            more = by.node.read(executor, f"{turn}/roots", outputs)
            known = [old + new.ranges for old, new in zip(known, more, strict=True)]
    return _whole(written), spanning + last, len(merges)


def _whole(outputs: Sequence[MapOutputs]) -> Ranges:
    """All the records that map tasks wrote, whatever their buckets."""
    return [RecordRange(url, 0, int(ends[-1])) for url, ends in flatten(outputs)]


def _as_edges(links: Records) -> Records:
    fields = {name: links[name] for name, _ in LINK_FIELDS}
    return records(EDGE, u=links["a"], v=links["b"], **fields)


def _as_links(edges: Records) -> Records:
    return records(LINK, **{name: edges[name] for name, _ in LINK_FIELDS})


def _is_head(nodes: Array, turn: int) -> Mask:
    result: Mask = hash64(nodes, turn) >= np.uint64(2**63)
    return result


def _send_to_tails(task: Task, edges: Records, turn: int, by: _Shuffles) -> MapOutputs:
    """Drop edges that close a cycle, and send the rest to their tail, or else their lower end."""
    edges = edges.take(forest.spanning(edges["u"], edges["v"]))
    low, high = np.minimum(edges["u"], edges["v"]), np.maximum(edges["u"], edges["v"])
    turned = _is_head(low, turn) & ~_is_head(high, turn)
    edges["u"], edges["v"] = np.where(turned, high, low), np.where(turned, low, high)
    return by.u.write(task, edges)


def _start(task: Task, links: Bucket, by: _Shuffles) -> MapOutputs:
    return _send_to_tails(task, _as_edges(links.load()), 0, by)


def _hook(task: Task, bucket: Bucket, turn: int, by: _Shuffles) -> _Hooks:
    """Merge each owned tail into the head of its first edge to one, and move the edges' `u`."""
    hooks, outputs = np.empty(0, EDGE), []
    for edges in bucket.stream(task):
        mating = ~_is_head(edges["u"], turn) & _is_head(edges["v"], turn)
        hooks = np.concatenate([hooks, edges[mating]])
        hooks = hooks.take(np.unique(hooks["u"], return_index=True)[1])
    for edges in bucket.stream(task):
        edges["u"] = replace(edges["u"], hooks["u"], hooks["v"])
        outputs += by.v.write(task, edges.take(forest.spanning(edges["u"], edges["v"])))
    merges = records(ROOTED, node=hooks["u"], root=hooks["v"])
    links = task.put(_as_links(hooks))
    return _Hooks(outputs, task.put(merges), by.root.write(task, merges), links)


def _contract(task: Task, bucket: Bucket, tails: Ranges, turn: int, by: _Shuffles) -> MapOutputs:
    """Move the edges' `v` as their `u` was moved, and send them on for the next turn."""
    merges, outputs = scratch.load(tails, ROOTED), []
    for edges in bucket.stream(task):
        edges["v"] = replace(edges["v"], merges["node"], merges["root"])
        outputs += _send_to_tails(task, edges, turn, by)
    return outputs


def _finish(task: Task, left: Bucket, by_node: Shuffle) -> tuple[MapOutputs, Ranges]:
    edges = _as_edges(left.load()) if left.dtype == LINK else left.load()
    # Any member could be the root. A random one spreads the groups evenly over the partitions.
    spanning, nodes, roots = forest.connected(edges["u"], edges["v"])
    rooted = records(ROOTED, node=nodes, root=roots).compress(nodes != roots)
    return by_node.write(task, rooted), task.put(_as_links(edges.take(spanning)))


def _unwind(task: Task, bucket: Bucket, known: Ranges, by: _Shuffles) -> MapOutputs:
    """Give each tail of a round the root that its head has in the later rounds."""
    rooted, outputs = scratch.load(known, ROOTED), []
    for merges in bucket.stream(task):
        merges["root"] = replace(merges["root"], rooted["node"], rooted["root"])
        outputs += by.node.write(task, merges)
    return outputs
