"""Why a row is where it is, and what ties it to another, from the manifests and the links."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order

from kinsplit.answers import Explanation, Link, Placed
from kinsplit.arrays import Ints
from kinsplit.errors import InputError
from kinsplit.incremental.ledger import Kept
from kinsplit.output.examples import label_text
from kinsplit.reading import values
from kinsplit.runtime import store
from kinsplit.using import reasons
from kinsplit.using.finished import Finished, block_of, is_hidden

#: A chain is sought in groups up to the first size, and the cause of an exclusion up to the second.
MOST_CHAINED_ROWS, _MOST_SEARCHED_ROWS = 20_000_000, 10_000
_SHOWN_LINKS, _SHOWN_STEPS = 10, 100
_FILES_AT_ONCE = 8
_IN_VAULT = " Its links are in the vault: name that with --vault."
Cells = dict[str, Any]


def explain(finished: Finished, vault: str | None, row_id: object, other_id: object) -> Explanation:
    name, other_name = _spelled(row_id), None if other_id is None else _spelled(other_id)
    with finished.reached():
        return _Explainer(finished, vault).explain(name, other_name)


def _spelled(value: object) -> str:
    if isinstance(value, str | int) and not isinstance(value, bool):
        return str(value)
    own = values.as_bytes(values.plain(pa.array([value])))[0].as_py() or b""
    return own.decode(errors="surrogateescape")


def _placed(cells: Cells) -> Placed:
    own = {name: value for name, value in cells.items() if name in Placed.model_fields}
    return Placed(**own | {"label": label_text(cells.get("label"))})


def _cells(rows: pa.Table) -> list[Cells]:
    return list(rows.drop_columns("id").append_column("id", [values.spell(rows["id"])]).to_pylist())


def _waves(files: Sequence[Kept], column: str) -> Iterator[tuple[Kept, pa.ChunkedArray]]:
    for start in range(0, len(files), _FILES_AT_ONCE):
        own = files[start : start + _FILES_AT_ONCE]
        yield from zip(own, store.in_threads(lambda f: f.skim([column])[0], own), strict=True)


class _Explainer:
    def __init__(self, finished: Finished, vault: str | None) -> None:
        self.finished, self.state = finished, finished.state
        self.files = {name: finished.under(name) for name in ("manifest", "links", "matches")}
        if vault:
            private = finished.in_vault(vault)
            # The vault has the hidden rows again, whole.
            shown = [file for file in self.files["manifest"] if not is_hidden(file)]
            self.files["manifest"] = private[""] + shown
            for name in ("links", "matches"):
                self.files[name] += private[f"_{name}"]
        self.shards = pa.array(list(self.state.starts), pa.large_string())
        self.starts = np.array(list(self.state.starts.values()))

    def explain(self, name: str, other_name: str | None) -> Explanation:
        found = self._find([name, *filter(None, [other_name])])
        row, other = _placed(found[name]), _placed(found[other_name]) if other_name else None
        why = reasons.why(self.finished.report, row, found[name])
        unlinked = Explanation(row=row, why=why + _IN_VAULT, links=[], link_count=0, other=other)
        if row.shard is None:
            return unlinked
        is_joined = other is not None and other.group == row.group
        seeks_cause = not other and row.reason not in (None, "filtered", "bad_embedding")
        is_large, hint = row.group_rows > _MOST_SEARCHED_ROWS, ""
        if seeks_cause and is_large:
            seeks_cause, hint = False, " Its group is large, so name a second id to see a chain."
        if is_joined and row.group_rows > MOST_CHAINED_ROWS:
            raise InputError(
                f"Both rows are in group {row.group}, of {row.group_rows:,} rows. A chain is "
                f"sought among at most {MOST_CHAINED_ROWS:,}."
            )
        at = self._position(row)
        links, count = self._links(row, keeps_all=is_joined or seeks_cause)
        if (is_joined or seeks_cause) and len(links) < row.group_rows - 1:
            return unlinked
        a, b = links["a"].to_numpy(), links["b"].to_numpy()
        own = np.flatnonzero((a == at) | (b == at))[:_SHOWN_LINKS]
        steps = [(at, int(a[n] + b[n] - at), n) for n in own.tolist()]
        chain: list[tuple[int, int, int]] | None = [] if is_joined else None
        if len(links) and (is_joined or seeks_cause):
            other, chain = self._chain(a, b, at, other)
        shown = chain or []
        if len(shown) > _SHOWN_STEPS:
            shown = shown[: _SHOWN_STEPS // 2] + shown[-_SHOWN_STEPS // 2 :]
        told = self._told(links, steps + shown)
        return Explanation(
            row=row,
            why=why + self._match(row) + hint,
            links=told[: len(steps)],
            link_count=count,
            other=other,
            chain=None if chain is None else told[len(steps) :],
            chain_length=None if chain is None else len(chain),
        )

    def _position(self, row: Placed) -> int:
        assert row.shard is not None
        assert row.row is not None
        return self.state.starts[row.shard] + row.row

    def _positions(self, table: pa.Table, end: str = "") -> Ints:
        shard = pc.index_in(table[f"shard{end}"], self.shards).to_numpy()
        positions: Ints = self.starts[shard] + table[f"row{end}"].to_numpy()
        return positions

    def _find(self, names: list[str]) -> dict[str, Cells]:
        wanted = pa.array(
            [name.encode(errors="surrogateescape") for name in names], pa.large_binary()
        )
        found: dict[str, Cells] = {}
        example = ""
        for file, ids in _waves(self.files["manifest"], "id"):
            index = pc.index_in(values.as_bytes(ids.combine_chunks()), wanted)
            example = example or "".join(values.spell(ids[:1]))
            if index.null_count < len(index):
                rows = _cells(file.table().filter(index.is_valid()))
                found |= zip((names[n] for n in index.drop_null().to_pylist()), rows, strict=True)
            if len(found) == len({*names}):
                return found
        lacking = next(name for name in names if name not in found)
        raise InputError(
            f"No row of {self.finished.url} has the id {lacking!r}. One has {example!r}."
        )

    def _at(self, positions: Ints) -> dict[int, Cells]:
        blocks, found = {*(positions // self.state.block_rows).tolist()}, dict[int, Cells]()
        placed = (file for file in self.files["manifest"][::-1] if not is_hidden(file))
        for file in (file for file in placed if block_of(file) in blocks):
            table = file.table()
            rows = np.flatnonzero(np.isin(own := self._positions(table), positions))
            found |= (
                zip(own[rows].tolist(), _cells(table.take(rows)), strict=True) if len(rows) else ()
            )
        return found

    def _links(self, row: Placed, *, keeps_all: bool) -> tuple[pa.Table, int]:
        """The group's links or just the row's first few, and how many the row has."""
        files, at = self.files["links"], self._position(row)
        parts, left, count = list[pa.Table](), row.group_rows - 1, 0
        for file, groups in _waves(files if left else files[:1], "group"):
            is_own = pc.equal(groups, row.group)
            if parts and not pc.any(is_own).as_py():
                continue
            own = file.table().filter(is_own)
            a, b = (self._positions(own, end) for end in ("_a", "_b"))
            key = own["key"].combine_chunks().dictionary_encode()
            links = pa.table({"a": a, "b": b, "similarity": own["similarity"], "key": key})
            touching = np.flatnonzero((a == at) | (b == at))
            parts.append(links if keeps_all else links.take(touching[:_SHOWN_LINKS]))
            count += len(touching)
            if not (left := left - len(own)):
                break
        return pa.concat_tables(parts), count

    def _chain(
        self, a: Ints, b: Ints, start: int, other: Placed | None
    ) -> tuple[Placed | None, list[tuple[int, int, int]] | None]:
        """To the other row, or else the nearest kept one: each step's positions and link."""
        nodes, index = np.unique(np.concatenate([a, b]), return_inverse=True)
        u, v, first = index[: len(a)], index[len(a) :], int(np.searchsorted(nodes, start))
        graph = coo_array((np.ones(len(a)), (u, v)), (len(nodes), len(nodes))).tocsr()
        order, before = breadth_first_order(graph, first, directed=False)
        if other is None:
            members = self._at(nodes)
            kept = (members[n] for n in nodes[order].tolist() if members[n]["reason"] is None)
            if (cells := next(kept, None)) is None:
                return None, None
            other = _placed(cells)
        # In a tree, each link leads from one of its ends towards the start.
        link = np.empty(len(nodes), np.int64)
        link[np.where(before[u] == v, u, v)] = np.arange(len(a))
        node, steps = int(np.searchsorted(nodes, self._position(other))), []
        while node != first:
            steps.append((int(nodes[before[node]]), int(nodes[node]), int(link[node])))
            node = before[node]
        return other, steps[::-1]

    def _told(self, links: pa.Table, steps: list[tuple[int, int, int]]) -> list[Link]:
        rows = self._at(np.array([end for own in steps for end in own[:2]], np.int64))
        return [
            Link(
                a=rows[a]["id"],
                b=rows[b]["id"],
                b_split=rows[b]["split"],
                similarity=(cosine := links["similarity"][n].as_py()) and round(cosine, 6),
                key=links["key"][n].as_py(),
            )
            for a, b, n in steps
        ]

    def _match(self, row: Placed) -> str:
        number = self._position(row) // self.state.block_rows
        files = [own for own in self.files["matches"] if block_of(own) == number]
        for table in (own.table() for own in files if row.reason == "reference"):
            for own in table.filter(self._positions(table) == self._position(row)).to_pylist():
                how = f"by {own['key']!r}" if own["key"] else f"at cosine {own['similarity']:.4f}"
                return (
                    f" It matches {own['reference_shard']}, row {own['reference_row']}, of "
                    f"{own['reference']}, {how}."
                )
        return ""
