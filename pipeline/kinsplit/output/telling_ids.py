"""Refusing a vault whose labels could be read from the ids, which stay public.

It tries what a reader would: look for the label in the id, or sort the ids and take a neighbour's
label. For that one row stands for its group, whose other rows are hidden with it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array
from kinsplit.errors import UnsplittableError
from kinsplit.groups.members import Grouped
from kinsplit.job import Job
from kinsplit.reading import sql, values
from kinsplit.runtime.tasks import Stage

_SAMPLE_ROWS = 50_000
#: Ids tell the label if a guess gets this far from chance towards certainty (Cohen's kappa), by so
#: many standard errors, and in so many rows.
_MOST_KAPPA, _LEAST_ERRORS, _LEAST_ROWS = 0.5, 5, 10
_FIRST_WORDS, _LAST_WORDS = 8, 3


class Guess(NamedTuple):
    """In how many rows a way of guessing the label works, and in what share it would by chance."""

    rows: int
    right: int
    chance: float

    @property
    def tells(self) -> bool:
        gain, error = (
            self.right / self.rows - self.chance,
            np.sqrt(self.chance * (1 - self.chance) / self.rows),
        )
        is_clear = self.right >= _LEAST_ROWS and gain > _LEAST_ERRORS * error
        return bool(is_clear and gain >= _MOST_KAPPA * (1 - self.chance))


def check(stage: Stage, job: Job, blocks: Sequence[Grouped]) -> int:
    """Returns the rows that were tried."""
    rows, groups = (
        stage.fold(
            "sample", _sample, [(b, job.label_column, by_group) for b in blocks], _least_tags
        )
        for by_group in (False, True)
    )
    ids, names = (rows[name].combine_chunks() for name in ("id", "name"))
    guesses = [
        by_name(ids, names, pa.concat_arrays([names[1:], names[:1]])),
        *_by_neighbour(groups),
    ]
    for guess in (guess for guess in guesses if guess.tells):
        raise UnsplittableError(
            f"The ids tell the label, so --vault would hide nothing: ids such as "
            f"{ids[0].as_py()[:60]!r} give {job.label!r} away in {guess.right / guess.rows:.0%} of "
            f"a sample, where chance would in {guess.chance:.0%}. Add a column of random ids to "
            "the corpus, and name it with --id. A hash of a name that can be guessed is not random."
        )
    return len(rows)


def by_name(texts: pa.Array, names: pa.Array, other_names: pa.Array) -> Guess:
    """Looking for each row's label in its text. `other_names` show how often any label is there."""
    right, by_chance = (
        sql.evaluate("contains(lower(a), lower(b))", {"a": texts, "b": own}).true_count
        for own in (names, other_names)
    )
    return Guess(len(texts), right, by_chance / len(texts))


def _sample(block: Grouped, column: int, by_group: bool) -> pa.Table:
    rows, table = block.load(), block.source.files.load_values()
    chosen = np.flatnonzero(rows.labelled & ((rows.tag == rows.group) | (not by_group)))
    chosen = chosen[np.argsort(rows.tag[chosen])[:_SAMPLE_ROWS]]
    ids = values.as_bytes(table["id"].take(chosen).combine_chunks())
    names = table[f"class_{column}"].take(chosen).combine_chunks()
    names = pa.nulls(len(names), pa.large_binary()) if pa.types.is_nested(names.type) else names
    return pa.table(
        {
            "tag": rows.tag[chosen],
            "id": pc.coalesce(values.as_text(ids), values.as_hex(ids).cast(pa.large_string())),
            "label": rows.label_hashes(column)[chosen],
            "name": values.as_text(names),
        }
    )


def _least_tags(parts: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(parts).sort_by("tag")[:_SAMPLE_ROWS]


def _by_neighbour(sample: pa.Table) -> Iterator[Guess]:
    labels = sample["label"].to_numpy()
    if len(labels) < _LEAST_ROWS:
        return
    counts = np.unique(labels, return_counts=True)[1]
    chance = float(np.sum(counts * (counts - 1)) / (len(labels) * (len(labels) - 1)))
    for order in _orders(sample["id"].combine_chunks()):
        yield Guess(len(labels) - 1, int(np.sum(labels[order[1:]] == labels[order[:-1]])), chance)


def _orders(ids: pa.Array) -> Iterator[Array]:
    """By the whole id, by its letters from either end, and by each of its first and last words."""
    padded = pc.replace_substring_regex(ids, r"\d+", "0" * 20 + r"\0")
    padded = pc.replace_substring_regex(padded, r"0*(\d{20,})", r"\1")
    letters = pc.replace_substring_regex(ids, r"\d+", "")
    keys = [padded, letters, pc.utf8_reverse(letters)]
    words = {"v": pc.split_pattern_regex(padded, r"[^\pL\pN]+")}
    places = [*range(1, _FIRST_WORDS + 1), *range(-_LAST_WORDS, 0)]
    keys += [sql.evaluate(f"v[{place}]", words) for place in places]
    return (pc.sort_indices(key).to_numpy() for key in keys)
