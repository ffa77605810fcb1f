"""What the commands on a finished split answer. Later releases may add fields."""

from datetime import datetime

from kinsplit.report import Section


class Placed(Section):
    """A row as its manifest has it."""

    id: str
    split: str
    reason: str | None
    group: int
    group_rows: int
    shard: str
    row: int
    label: str | None = None
    time: datetime | None = None
    fold: int | None = None


class Link(Section):
    """Two rows, by id, that are a pair or share a key's value."""

    a: str
    b: str
    b_split: str
    similarity: float | None
    key: str | None


class Explanation(Section):
    row: Placed
    why: str
    #: The row's own links, or the first of them.
    links: list[Link]
    link_count: int
    #: The row that was asked about too or, for one that a tie excludes, the nearest that is kept.
    other: Placed | None = None
    #: From `row` to `other`. A long chain lacks its middle, and is null if there is none.
    chain: list[Link] | None = None
    chain_length: int | None = None
