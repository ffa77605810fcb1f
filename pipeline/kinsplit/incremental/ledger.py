"""The `history` folder of an output: every id of the chain, and all that has trained."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from kinsplit.arrays import Array, Records, records
from kinsplit.errors import InputError
from kinsplit.output import manifest
from kinsplit.output.files import Written
from kinsplit.reading import parquet
from kinsplit.reading.keys import KeyForm
from kinsplit.reading.listing import Listed
from kinsplit.runtime import store
from kinsplit.runtime.exchange import BUCKET

STATE = "history/state.json"
ROWS, ABSENT_ROWS, VALUES = "history/rows/", "history/absent/", "history/values/"
#: The rows that a vault hides, in the order of their hashes. Nothing is reused for them, since that
#: would need their places.
HIDDEN_ROWS = "history/hidden/"
#: The vault's copy of those. It alone has their signatures, which would match an id to its vector.
IN_VAULT = "_history"
#: For each `code_file_rows` of each block, the codes of the rows that have one, by `CODER`.
CODES = "history/codes/"
#: The codes of vectors that are gone, and those of their coders that `CODER` is not.
DELETED, OLD_CODERS = "history/deleted/", "history/coders/"
#: The search's fit. These files, `cell` and `digest` mean something only to this `METHOD`, so a
#: release that changes them takes another number, and searches earlier outputs' rows afresh.
FIT, CODER, CELLS = "history/fit.json", "history/coder.npz", "history/cells.npz"
METHOD = 1
#: The `group` of a row that is tied to no other, and the `digest` of one whose work is not reused.
ALONE, NO_DIGEST = -1, 0
#: No earlier work on a larger group is reused, since one task must hold all its links.
MOST_CARRIED_ROWS = 2**18

#: One id. `split` is that of the output's own manifests, and the like fields are as in `PAST`.
ENTRY = np.dtype(
    [
        ("hash", np.uint64, 2),
        ("digest", np.uint64),
        ("group", np.int64),
        ("position", np.int64),
        ("signature", np.uint64),
        #: If it `has_code`: the file of `CODES`, counted over all that are read, and the row there.
        ("code_file", np.uint32),
        ("code_row", np.uint32),
        BUCKET,
        ("cell", np.int32),
        ("place", np.int8),
        ("limit", np.int8),
        ("split", np.int8),
        ("used", np.int8),
        ("fold", np.int8),
        ("memory", np.int8),
        ("sealed", bool),
        ("clear", bool),
        ("has_code", bool),
    ],
    align=True,
)
_COLUMNS: tuple[str, ...] = (
    "digest",
    "group",
    "cell",
    "place",
    "limit",
    "split",
    "used",
    "fold",
    "sealed",
)
#: Format 1 lacks these, which then read as zero.
_COLUMNS += ("signature", "memory", "clear", "has_code")
_WORDS = ("hash_low", "hash_high")


class HeldOut(BaseModel):
    cutoff: int | None
    #: The set's size as the job gave it, and the rows that this stands for.
    size: int | float | None
    rows: int
    #: It is not topped up to that while it has this many.
    enough_rows: int
    is_fixed: bool


class Proof(BaseModel):
    """The terms under which the search and the seal may be reused."""

    method: int
    threshold: float
    search_recall: float
    #: The corpus's rows when the cells were fitted.
    fitted_rows: int


class State(BaseModel):
    #: The id column, or None for positional ids.
    id: str | None
    dimensions: int
    is_timed: bool
    #: Unless the seal was a sample, or there are no vectors.
    proof: Proof | None
    sets: dict[str, HeldOut]
    folds: int | None
    fold_cutoffs: list[int]
    #: The rows in each file of `ROWS` but the last, and each shard's first position.
    block_rows: int
    starts: dict[str, int]
    #: The groups of more than `MOST_CARRIED_ROWS`.
    giants: list[int]
    #: With positional ids, every shard that the chain has had, by flag.
    shards: dict[str, list[Listed]]
    #: As in `Scope.typings`.
    typings: dict[str, str]
    #: The forms in which the chain's runs have hashed the `VALUES`. Format 1 does not say.
    key_forms: list[KeyForm] = ["cell"]
    #: For each key that was renamed, the other names under which its values were hashed.
    former_keys: dict[str, list[str]] = {}
    #: The rows of a block that one file of `CODES` covers. Format 1 has no such file.
    code_file_rows: int = 2**16


class Kept(NamedTuple):
    """A file of a finished output."""

    output: str
    file: Written

    @property
    def url(self) -> str:
        return f"{self.output}/{self.file.path}"

    def read(self) -> bytes:
        if not self.file.is_content(data := store.read_if_present(self.url)):
            raise self._damaged()
        return data or b""

    def skim(self, columns: list[str]) -> pa.Table:
        """Only these columns are fetched, so the checksum cannot be checked."""
        try:
            return parquet.read_columns(self.url, columns)
        except (FileNotFoundError, InputError):
            raise self._damaged() from None

    def _damaged(self) -> InputError:
        return InputError(
            f"{self.url} is missing, or not as it was written. Restore the whole output, which "
            "`kinsplit verify` checks."
        )

    def table(self, columns: list[str] | None = None) -> pa.Table:
        return manifest.from_parquet(self.read(), columns)


def value_count(files: list[Kept]) -> int:
    """No fewer than they hold: hashes do not compress."""
    return sum(own.file.size for own in files) // 16


def hashes_in(table: pa.Table) -> Array:
    return np.stack([table[name].to_numpy() for name in _WORDS], axis=1)


def of_hashes(hashes: Array) -> pa.Table:
    return pa.table(dict(zip(_WORDS, np.ascontiguousarray(hashes.T), strict=True)))


def of_entries(entries: Records) -> pa.Table:
    table = of_hashes(entries["hash"])
    for name in _COLUMNS:
        table = table.append_column(name, pa.array(entries[name].copy()))
    return table


def entries_in(table: pa.Table) -> Records:
    fields = {name: table[name].to_numpy() for name in _COLUMNS if name in table.column_names}
    return records(ENTRY, hash=hashes_in(table), **fields)
