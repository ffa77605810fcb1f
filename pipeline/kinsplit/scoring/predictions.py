"""Reading a table of predictions or scores, of any size, for the rows of one set."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Array, find_hashes, scramble
from kinsplit.errors import InputError, SettingsError
from kinsplit.names import matching, quoted
from kinsplit.reading import column_types, folders, frames, recipe, values
from kinsplit.reading.canonical import DIFFERENCES, alike_pairs, canonical
from kinsplit.reading.columns import METADATA
from kinsplit.reading.frames import View
from kinsplit.reading.headers import read_headers
from kinsplit.reading.listing import absolute, list_corpus
from kinsplit.reading.others import scope_of
from kinsplit.reading.scope import Named
from kinsplit.reading.shards import Table, usual_block_rows
from kinsplit.report import Notice
from kinsplit.runtime.digests import digest
from kinsplit.using import fitting
from kinsplit.using.source import Reader, read_whole
from kinsplit.using.stages import Stages

#: Sums of the squares of squared errors must stay finite.
MAX_NUMBER = 1e60


class Wanted(NamedTuple):
    """A set's ids, and how their predictions are read."""

    split: str
    ids: pa.ChunkedArray
    id_column: str
    encoding: str
    are_numbers: bool
    is_boolean: bool


class Predictions(NamedTuple):
    url: str
    #: `prediction` or `score`.
    column: str
    #: For each row of the set: a float, or a class as `as_class` spells it.
    values: pa.Array
    digests: tuple[str, str]


def as_class(spelled: pa.Array, is_boolean: bool) -> pa.Array:
    """Spaces around a class are no part of it, 7.0 is 7, and True and 1 are true."""
    own = values.without_point_zero(pc.replace_substring_regex(spelled, "^ +| +$", ""))
    if is_boolean:
        own = pc.replace_substring_regex(own, "^(?i:true|1)$", "true")
        own = pc.replace_substring_regex(own, "^(?i:false|0)$", "false")
    return values.as_bytes(own)


def are_truths(labels: pa.ChunkedArray) -> bool:
    own = as_class(values.as_bytes(labels.unique()), is_boolean=True)
    return {*own.to_pylist()} <= {b"true", b"false"}


def refuse_alike_classes(known: pa.Array) -> None:
    """`Cat` and `cat` may be one class, and `A` and `a` two. A wrong guess spoils the score."""
    for pair in alike_pairs(known)[:1].tolist():
        a, b = (quoted(values.shown(known[n].as_py() or b"")[:40]) for n in pair)
        raise SettingsError(
            f"The labels have both {a} and {b}, which differ only in {DIFFERENCES}. Say what such "
            "classes are, with --alike-classes same or --alike-classes different."
        )


def check_classes(own: Predictions, known: pa.Array) -> list[Notice]:
    """Raises where the form is wrong, since that would spend a look at the test set on nothing."""
    strange = own.values.filter(pc.invert(pc.is_in(own.values, known.unique())))
    if not len(strange):
        return []
    ours, theirs = canonical(strange), canonical(known.unique())
    is_fraction = pc.match_substring_regex(strange, r"^-?\d*[.,]\d+([eE][-+]?\d+)?$|^\de-\d+$")
    misspelled = strange.filter(pc.or_(pc.is_in(ours, theirs), is_fraction))
    example, usual = (
        quoted(values.shown(v[0].as_py() or b"")[:40])
        for v in (misspelled if len(misspelled) else strange, known)
    )
    message = f"{len(strange):,} of the predictions in {own.url} are no class, such as {example}."
    remedy = f"Give classes as the labels spell them, such as {usual}."
    if len(misspelled) or len(strange) == len(own.values):
        raise InputError(f"{message} {remedy}")
    return [Notice(code="unknown_classes", message=message, remedy=remedy)]


def _summed(ids: Array, cells: pa.Array) -> Array:
    """The same for the same rows in any order."""
    if pa.types.is_floating(cells.type):
        # A model's float32 values are other float64 ones once they have been text.
        cells = cells.cast(pa.float32(), safe=False)
    own = scramble(ids ^ scramble(values.hash128(values.as_bytes(cells)), 0), 0)
    return np.asarray(own.sum(axis=0))


def _opened(stages: Stages, flag: str, url: str, wanted: Wanted) -> tuple[Table, View, str]:
    names = (wanted.id_column, "id", "prediction", "score")
    job = Reader.model_construct(
        metadata=(url,), output="", positional_ids=True, encoding=wanted.encoding, optional=names
    )
    try:
        listing, strays = list_corpus(job)
        folders.refuse_lost_shards(strays)
    except InputError as error:
        raise InputError(str(error).replace("--metadata", flag)) from None
    headers = read_whole(stages, read_headers(job, listing))
    if not (shards := [own for own in headers.shards.values() if own.rows]):
        raise InputError(f"{flag} {url} has no rows.")
    table = Table(shards, usual_block_rows(sum(own.rows for own in shards)))
    scope, stored = scope_of(job, headers, table), Named("", table).columns
    id_name, name = (
        next((n for n in own if matching(n, stored)), own[0]) for own in (names[:2], names[2:])
    )
    ids = recipe.id_column(scope.stored(flag, METADATA, id_name))
    column = scope.stored(flag, METADATA, name)
    is_json = bool(column.look and column.look.kind == "nested")
    column_types.check_single(column.what, column.kinds, is_json=is_json)
    # Pandas writes the id 7 as 7.0 in a column with gaps.
    return table, View([replace(ids, is_key=pa.types.is_integer(wanted.ids.type)), column]), name


def read(stages: Stages, flag: str, url: str, wanted: Wanted) -> Predictions:
    """Raises `InputError` unless each row of the set has one value. Other ids are passed over."""
    table, view, name = _opened(stages, flag, url := absolute(url), wanted)
    (ids, column), are_numbers = view.columns, wanted.are_numbers or name == "score"
    names = wanted.ids.combine_chunks()
    if values.is_bytes(names.type) and ids.look:
        # As an export spells them.
        names = values.as_hex(names)
    hashes = values.hash128(values.as_bytes(names))
    whole, found, indices, places = np.zeros(2, np.uint64), [], [], []
    for run in table.runs:
        spelled, cells, start = [], [], run.start
        for frame in frames.frames(run, view):
            spelled.append(frame.spelled(ids))
            if are_numbers:
                remedy = "Write every value as a plain number, such as -1319.63"
                numbers = fitting.numbers_in(frame, column, np.arange(frame.rows), remedy)
                cells.append(pa.array(numbers))
            else:
                cells.append(as_class(values.as_bytes(frame.values(column)), wanted.is_boolean))
        theirs, own = values.hash128(pa.concat_arrays(spelled)), pa.concat_arrays(cells)
        whole += _summed(theirs, own)
        index, is_wanted = find_hashes(hashes, theirs)
        found.append(own.filter(is_wanted))
        indices.append(index[is_wanted])
        places.append(start + np.flatnonzero(is_wanted))
        if sum(map(len, indices)) > len(hashes):
            break
    index, place, own = np.concatenate(indices), np.concatenate(places), pa.concat_arrays(found)

    def spell(row: int) -> str:
        return quoted(values.spell(wanted.ids[row : row + 1])[0])

    counts = np.bincount(index, minlength=len(hashes))
    for row in np.flatnonzero(counts > 1)[:1].tolist():
        both = ", and ".join(map(table.place, place[index == row][:2].tolist()))
        raise InputError(f"{flag}: the id {spell(row)} is in both {both}. Keep one.")
    if len(lacking := np.flatnonzero(counts == 0)):
        example = quoted(frames.spell_row(table.span(0, 1), view, (), 0)[0])
        hint = f" Its own are such as {example}. Check --split." * (not len(index))
        hint = hint or " If those images were deleted, continue the split and score the new one."
        raise InputError(
            f"{flag} {url} lacks {len(lacking):,} of the {len(hashes):,} {wanted.split} ids, such "
            f"as {spell(lacking[0])}.{hint}"
        )
    is_usable = pc.less_equal(pc.abs(own), MAX_NUMBER) if are_numbers else own.is_valid()
    if (row := pc.index(is_usable, False).as_py()) >= 0:
        fault = "empty, not finite or too large" if are_numbers else "empty"
        raise InputError(f"{table.place(place[row])}: the {name} is {fault}.")
    own = own.take(np.argsort(index))
    digests = (digest(name, sums.tolist()) for sums in (_summed(hashes, own), whole))
    return Predictions(url, name, own, (next(digests), next(digests)))
