"""Naming the rows that made a bridge: the shortest path of links from a retired row to its cause.

A row *wins* if its mark is its group's: it is of the earlier split, or has a value that trained.
Only the other rows are gathered, so a bridge to a giant costs no more than any other.
"""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from kinsplit.arrays import Ints, Records, find, records
from kinsplit.assignment import rules
from kinsplit.assignment.rules import SPLITS, read_groups, write_groups
from kinsplit.groups.forest import LINK
from kinsplit.groups.members import Grouped
from kinsplit.groups.past import Place
from kinsplit.reading import values
from kinsplit.report import Bridge
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal.rounds import Sealed

_MOST_BRIDGES = 1000
#: Rows that are gathered, with the retired ones first, and rows that one bridge names.
_MOST_NODES, _MOST_NAMED = 1_000_000, 20
_NODE = np.dtype([("position", np.int64), ("bridged", bool), ("wins", bool)])


def name_bridges(stage: Stage, sealed: Sealed) -> list[Bridge]:
    blocks = sealed.blocks
    groups = write_groups(stage, stage.fold("bridged", _groups, [(b,) for b in blocks], _least))
    nodes = stage.fold("nodes", _nodes, [(block, groups) for block in blocks], _first)
    is_whole = len(nodes) < _MOST_NODES
    positions = write_groups(stage, nodes["position"].copy())
    batches = exchange.batches(sealed.grouping.forest, stage.budget.task_bytes // LINK.itemsize)
    edges = stage.fold(
        "edges", _edges, [([], positions), *((b, positions) for b in batches)], np.concatenate
    )
    retired = nodes["position"][nodes["bridged"]][:_MOST_BRIDGES]
    paths = _paths(nodes, edges) if is_whole else retired[:, None].tolist()

    wanted = np.unique([position for path in paths for position in path])
    own = [(b, wanted[wanted // blocks[0].source.block.stop == n]) for n, b in enumerate(blocks)]
    told = exchange.flatten(stage.map("ids", _tell, [job for job in own if len(job[1])]))
    rows = dict(zip(wanted.tolist(), told, strict=True))
    found = []
    for path in paths:
        (name, group, place), rest = rows[path[0]], [rows[position] for position in path[1:]]
        by = [other for other, _, was in rest if was > Place.TEST][:_MOST_NAMED]
        end = rows[path[-1]][0] if is_whole else None
        found.append(Bridge(group=group, split=SPLITS[place], retired=name, by=by, to=end))
    return found


def _groups(block: Grouped) -> Ints:
    rows = block.load()
    return _least([rows.group[rules.bridged(rows)]])


def _least(parts: list[Ints]) -> Ints:
    return np.unique(np.concatenate(parts))[:_MOST_BRIDGES]


def _nodes(block: Grouped, groups: list[Parcel]) -> Records:
    rows = block.load()
    bridged, wins = rules.bridged(rows), rows.past["mark"] == rows.group_mark
    nodes = records(_NODE, position=block.source.block.positions, bridged=bridged, wins=wins)
    return _first([nodes.compress(find(read_groups(groups), rows.group)[1] & (bridged | ~wins))])


def _first(parts: list[Records]) -> Records:
    nodes = np.concatenate(parts)
    return nodes.take(np.lexsort((nodes["position"], ~nodes["bridged"]))[:_MOST_NODES])


def _edges(parcels: Sequence[Parcel], positions: list[Parcel]) -> Ints:
    """As (links, 2): the links between nodes, and one from each node to a winner outside them."""
    links, nodes = exchange.load(parcels, LINK), read_groups(positions)
    ends = np.stack([links["a"], links["b"]], axis=1)
    inside = find(nodes, ends.ravel())[1].reshape(-1, 2)
    outward = np.concatenate(
        [ends[inside[:, 0] & ~inside[:, 1]], ends[inside[:, 1] & ~inside[:, 0], ::-1]]
    )
    first = np.unique(outward[:, 0], return_index=True)[1]
    return np.concatenate([ends[inside.all(axis=1)], outward[first]])


def _paths(nodes: Records, edges: Ints) -> list[list[int]]:
    """From each retired row that is nearer to a winner than the retired rows beside it."""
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
    for node in retired[~bridged[toward[retired]]][:_MOST_BRIDGES]:
        path = [node]
        while toward[path[-1]] != root:
            path.append(toward[path[-1]])
        paths.append(positions[path[:-1][: _MOST_NAMED + 1] + path[-1:]].tolist())
    return paths


def _tell(task: Task, block: Grouped, positions: Ints) -> list[tuple[str, int, int]]:
    """Each row's id, group and place."""
    members, rows = block.load(), positions - block.source.block.start
    ids = values.spell(block.source.files.load_values()["id"].take(rows))
    return list(
        zip(ids, members.group[rows].tolist(), members.past["place"][rows].tolist(), strict=True)
    )
