"""A few rows to look at: sample pairs, and members of the largest groups."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from kinsplit.arrays import Array, Ints, Mask, Records, rank_within, records, scramble
from kinsplit.assignment.rules import SPLITS
from kinsplit.groups.forest import BY_PAIR
from kinsplit.groups.members import Grouped, Members
from kinsplit.job import Job
from kinsplit.reading import frames, values
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.frames import View
from kinsplit.report import Examples, LargeGroup, Pair, Row
from kinsplit.runtime import access
from kinsplit.runtime.exchange import flatten
from kinsplit.runtime.tasks import Stage, Task

#: A row of a group. Those with the least `order` are shown.
MEMBER = np.dtype([(name, np.int64) for name in ("position", "order", "group", "rows")])
_PAIRS_A_STEP, _GROUPS, _MEMBERS = 3, 6, 8
_MOST_CHARACTERS, _MOST_URL_CHARACTERS = 200, 2000
#: Gives each row's split, and whether its label is kept from sight.
Placing = Callable[[Members], tuple[Array, Mask]]


class Rows(NamedTuple):
    """All that says what a row is."""

    blocks: Sequence[Grouped]
    joined: Sequence[Sequence[str]]
    images: View | None
    place: Placing | None

    @classmethod
    def of(
        cls,
        job: Job,
        corpus: Corpus,
        blocks: Sequence[Grouped],
        joined: Sequence[Sequence[str]],
        place: Placing | None,
    ) -> Self:
        recipe = corpus.recipe
        images = View([recipe.more[job.image_column]], recipe.where) if job.image_column else None
        return cls(blocks, joined, images, place)


def hundredths(similarity: Array) -> Ints:
    """Rounded down. A float32 is rounded first, so that 0.9 stays 0.9."""
    result: Ints = np.floor(similarity.astype(np.float64) * 100 + 1e-5).astype(np.int64)
    return result


def some_pairs(parts: list[Records]) -> Records:
    """Of records with a link's fields, the same few in any order and in any parts."""
    links = np.concatenate(parts)
    links = links.compress(links["key"] == BY_PAIR)
    lots, step = scramble(links["a"] ^ scramble(links["b"], 0).view(np.int64), 0), _step(links)
    if len(links) > 1000:
        # Most links have no chance, and sorting them would be most of the work.
        limits = np.minimum(0.99, 64 / np.bincount(step).clip(1)) * 2.0**64
        is_kept = (lots < limits[step]) | (np.bincount(step) <= 64)[step]
        links, lots = links.compress(is_kept), lots[is_kept]
    links = links.take(np.argsort(lots))
    return links.compress(rank_within(_step(links)) < _PAIRS_A_STEP)


def _step(links: Records) -> Ints:
    return hundredths(links["similarity"])


def members_of(block: Grouped, rows: Members) -> Records:
    """Those of a block's rows that `largest` might choose."""
    tied = np.flatnonzero(rows.group_rows > 1)
    position = block.source.block.start + tied
    own = {"order": rows.tag[tied], "group": rows.group[tied], "rows": rows.group_rows[tied]}
    return largest([records(MEMBER, position=position, **own)])


def largest(parts: list[Records]) -> Records:
    """A few `MEMBER` records of each of the largest groups, the largest first."""
    members = np.concatenate(parts)
    members = members.compress(
        members["rows"] >= np.unique(members["rows"])[-_GROUPS:].min(initial=2**62)
    )
    members = members.take(np.lexsort((members["order"], members["group"], -members["rows"])))
    rank = rank_within(members["group"])
    return members.compress((rank < _MEMBERS) & (np.cumsum(rank == 0) <= _GROUPS))


def describe(stage: Stage, rows: Rows, pairs: Records, members: Records) -> Examples:
    wanted = np.unique(np.concatenate([pairs["a"], pairs["b"], members["position"]]))
    numbers = wanted // rows.blocks[0].source.block.stop
    jobs = [
        (rows.blocks[n], rows.joined[n], wanted[numbers == n], rows.images, rows.place)
        for n in np.unique(numbers).tolist()
    ]
    told = dict(zip(wanted.tolist(), flatten(stage.map("examples", _tell, jobs)), strict=True))
    groups: dict[tuple[int, int], list[Row]] = {}
    for position, _, group, size in members.tolist():
        groups.setdefault((group, size), []).append(told[position])
    ends = sorted(pairs[["similarity", "a", "b"]].tolist())
    return Examples(
        pairs=[Pair(similarity=round(s, 6), a=told[a], b=told[b]) for s, a, b in ends],
        groups=[LargeGroup(group=g, rows=size, members=own) for (g, size), own in groups.items()],
    )


def _tell(
    task: Task,
    block: Grouped,
    joined: Sequence[str],
    positions: Ints,
    images: View | None,
    place: Placing | None,
) -> list[Row]:
    own = block.source.block
    rows, table = positions - own.start, block.source.files.load_values()
    told: list[dict[str, Any]] = [
        {"id": name[:_MOST_CHARACTERS]} for name in values.spell(table["id"].take(rows))
    ]
    split, is_hidden = place(block.load()) if place else (None, np.zeros(len(table), bool))
    urls = frames.spelled(own, images, joined) if images else pa.nulls(len(table))
    ends = np.cumsum([piece.stop - piece.start for piece in own.pieces])
    for fields, row in zip(told, rows.tolist(), strict=True):
        if split is not None:
            fields["split"] = SPLITS[split[row]]
        if "label" in table.column_names and not is_hidden[row]:
            fields["label"] = label_text(table["label"][row].as_py())
        # A path often has the class in it.
        if not is_hidden[row] and (url := urls[row].as_py()) and len(url) <= _MOST_URL_CHARACTERS:
            shard = own.pieces[np.searchsorted(ends, row, "right")].url
            fields["image"] = _as_url(values.shown(url).strip(), shard)
    return [Row(**fields) for fields in told]


def label_text(value: object) -> str | None:
    own = value if isinstance(value, list) else [value]
    text = ", ".join(values.shown(v) if isinstance(v, bytes) else str(v) for v in own)
    return None if value is None else text[:_MOST_CHARACTERS]


def _as_url(text: str, shard: str) -> str:
    """A relative path starts from its shard's folder, as in a Hugging Face image folder."""
    if "://" in text:
        return text
    if access.protocol(shard) and not text.startswith("/"):
        return f"{shard.rpartition('/')[0]}/{text}"
    return (Path(shard).parent / text.replace("\0", "")).absolute().as_uri()
