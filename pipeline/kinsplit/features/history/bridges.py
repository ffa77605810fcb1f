"""Naming the rows that made a bridge: the shortest path of links from a retired row to its cause.

A *bridge* ties a held-out row to an earlier split, which retires the row. A row *wins* if its mark
is its group's: it is in the earlier split, or has a key value that was in train. Only the other
rows are gathered, so a bridge to a giant costs no more than any other.
"""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from kinsplit.core.arrays import Ints, Records, find, flatten, records
from kinsplit.core.schema import SPLITS
from kinsplit.engine import Executor, Ranges, Task, stage
from kinsplit.results.report import Bridge
from kinsplit.stages.bounds import Place
from kinsplit.stages.components.forest import LINK
from kinsplit.stages.members import MemberSource
from kinsplit.stages.sampling import placement
from kinsplit.stages.sampling.assignment import read_groups, write_groups
from kinsplit.stages.seal.rounds import SealedSplit
from kinsplit.storage import scratch
from kinsplit.tables.columns import values

_MAX_BRIDGES = 1000
#: Rows that are gathered, with the retired ones first, and rows that one bridge names.
_MAX_NODES, _MAX_NAMED = 1_000_000, 20
_NODE = np.dtype([("position", np.int64), ("bridged", bool), ("wins", bool)])


@stage("publish")
def name_bridges(executor: Executor, sealed: SealedSplit, changes: dict[str, int]) -> list[Bridge]:
    """Return this run's first thousand bridges. `changes` is `SavedHistory.changes`.

    If their groups have too many rows to gather, a bridge names only its retired row.
    """
    if not changes["bridged"]:
        return []
    sources = sealed.sources
    numbers = executor.tree_reduce("bridged", _groups, list(zip(sources)), _first_groups)
    groups = write_groups(executor, numbers)
    nodes = executor.tree_reduce("nodes", _nodes, [(s, groups) for s in sources], _first_nodes)
    is_complete = len(nodes) < _MAX_NODES
    positions = write_groups(executor, nodes["position"].copy())
    batches = scratch.batches(sealed.grouping.forest, executor.budget.task_bytes // LINK.itemsize)
    batch_jobs = [([], positions), *((batch, positions) for batch in batches)]
    edges = executor.tree_reduce("edges", _edges, batch_jobs, np.concatenate)
    retired = nodes["position"][nodes["bridged"]][:_MAX_BRIDGES]
    paths = _paths(nodes, edges) if is_complete else retired[:, None].tolist()

    wanted = np.unique([position for path in paths for position in path])
    jobs = [(source, wanted[wanted // sources[0].stop == n]) for n, source in enumerate(sources)]
    described = executor.map("ids", _describe_rows, [job for job in jobs if len(job[1])])
    rows = dict(zip(wanted.tolist(), flatten(described), strict=True))
    found = []
    for path in paths:
        (name, group, place), rest = rows[path[0]], [rows[position] for position in path[1:]]
        by = [other for other, _, was in rest if was > Place.TEST][:_MAX_NAMED]
        end = rows[path[-1]][0] if is_complete else None
        found.append(Bridge(group=group, split=SPLITS[place], retired=name, by=by, to=end))
    return found


def _groups(source: MemberSource) -> Ints:
    rows = source.load()
    return _first_groups([rows.group[placement.bridged(rows)]])


def _first_groups(parts: list[Ints]) -> Ints:
    return np.unique(np.concatenate(parts))[:_MAX_BRIDGES]


def _nodes(source: MemberSource, groups: Ranges) -> Records:
    rows = source.load()
    bridged, wins = placement.bridged(rows), rows.bounds["mark"] == rows.group_mark
    nodes = records(_NODE, position=source.partition.positions, bridged=bridged, wins=wins)
    is_wanted = find(read_groups(groups), rows.group)[1] & (bridged | ~wins)
    return _first_nodes([nodes.compress(is_wanted)])


def _first_nodes(parts: list[Records]) -> Records:
    nodes = np.concatenate(parts)
    return nodes.take(np.lexsort((nodes["position"], ~nodes["bridged"]))[:_MAX_NODES])


def _edges(ranges: Ranges, positions: Ranges) -> Ints:
    """Return the links between nodes, and one from each to a winner outside, as (links, 2)."""
    links, nodes = scratch.load(ranges, LINK), read_groups(positions)
    ends = np.stack([links["a"], links["b"]], axis=1)
    inside = find(nodes, ends.ravel())[1].reshape(-1, 2)
    a_inside, b_inside = inside.T
    outward = np.concatenate([ends[a_inside & ~b_inside], ends[b_inside & ~a_inside, ::-1]])
    first = np.unique(outward[:, 0], return_index=True)[1]
    return np.concatenate([ends[inside.all(axis=1)], outward[first]])


def _paths(nodes: Records, edges: Ints) -> list[list[int]]:
    """Return the positions on a shortest path to a winner, for each retired row.

    A row whose path begins with a step to another retired row is left out.
    """
    positions = np.concatenate([nodes["position"], np.setdiff1d(edges, nodes["position"])])
    wins, bridged = np.ones(len(positions), bool), np.zeros(len(positions) + 1, bool)
    wins[: len(nodes)], bridged[: len(nodes)] = nodes["wins"], nodes["bridged"]
    a, b = find(positions, edges.ravel())[0].reshape(-1, 2).T
    # One more node, tied to every winner, makes it a search from all of them at once.
    root = len(positions)
    a, b = np.append(a, np.flatnonzero(wins)), np.append(b, np.full(wins.sum(), root))
    graph = coo_array((np.ones(len(a)), (a, b)), (root + 1, root + 1)).tocsr()
    toward = breadth_first_order(graph, root, directed=False)[1]
    retired = np.flatnonzero(bridged)
    paths = []
    for node in retired[~bridged[toward[retired]]][:_MAX_BRIDGES]:
        path = [node]
        while toward[path[-1]] != root:
            path.append(toward[path[-1]])
        paths.append(positions[path[:-1][: _MAX_NAMED + 1] + path[-1:]].tolist())
    return paths


def _describe_rows(task: Task, source: MemberSource, positions: Ints) -> list[tuple[str, int, int]]:
    """Each row's id, group and place."""
    members, rows = source.load(), positions - source.start
    ids = values.as_strings(source.files.load_values()["id"].take(rows))
    groups, places = members.group[rows].tolist(), members.bounds["place"][rows].tolist()
    return list(zip(ids, groups, places, strict=True))
