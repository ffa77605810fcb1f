"""Refusing a vault whose labels could be read from the ids, which stay public.

It tries what a reader would: look for the label in the id, or sort the ids and take a neighbour's
label. One row stands for each group, since a test row's neighbours in its group are hidden too.
"""

from collections.abc import Iterator, Sequence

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


def check(stage: Stage, job: Job, blocks: Sequence[Grouped]) -> int:
    """Returns the rows that were tried."""
    sample = stage.fold("sample", _sample, [(b, job.label_column) for b in blocks], _least_tags)
    if (rows := len(sample)) < _LEAST_ROWS:
        return rows
    for right, chance in _guesses(sample):
        gain = right - chance
        is_clear = gain > _LEAST_ERRORS * np.sqrt(chance * (1 - chance) / rows)
        if gain >= _MOST_KAPPA * (1 - chance) and is_clear and right * rows >= _LEAST_ROWS:
            raise UnsplittableError(
                f"The ids tell the label, so --vault would hide nothing: ids such as "
                f"{sample['id'][0].as_py()[:60]!r} give {job.label!r} away in {right:.0%} of the "
                f"groups, where chance would in {chance:.0%}. Add a column of random ids to the "
                "corpus, and name it with --id. A hash of a name that can be guessed is not random."
            )
    return rows


def _sample(block: Grouped, column: int) -> pa.Table:
    rows, table = block.load(), block.source.files.load_values()
    chosen = np.flatnonzero(rows.labelled & (rows.tag == rows.group))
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


def _guesses(sample: pa.Table) -> Iterator[tuple[float, float]]:
    """For each way of guessing: the share of the rows in which it works, and would by chance."""
    ids, names = sample["id"].combine_chunks(), sample["name"].combine_chunks()

    def contained(name: pa.Array) -> float:
        found = sql.evaluate("contains(lower(a), lower(b))", {"a": ids, "b": name})
        return float(found.true_count / len(ids))

    yield contained(names), contained(pa.concat_arrays([names[1:], names[:1]]))
    labels = sample["label"].to_numpy()
    counts = np.unique(labels, return_counts=True)[1]
    chance = float(np.sum(counts * (counts - 1)) / (len(labels) * (len(labels) - 1)))
    for order in _orders(ids):
        yield float(np.mean(labels[order[1:]] == labels[order[:-1]])), chance


def _orders(ids: pa.Array) -> Iterator[Array]:
    """By the whole id, by its letters, and by each of its first and last words."""
    padded = pc.replace_substring_regex(ids, r"\d+", "0" * 20 + r"\0")
    padded = pc.replace_substring_regex(padded, r"0*(\d{20,})", r"\1")
    keys = [padded, pc.replace_substring_regex(ids, r"\d+", "")]
    words = {"v": pc.split_pattern_regex(padded, r"[^\pL\pN]+")}
    places = [*range(1, _FIRST_WORDS + 1), *range(-_LAST_WORDS, 0)]
    keys += [sql.evaluate(f"v[{place}]", words) for place in places]
    return (pc.sort_indices(key).to_numpy() for key in keys)
