"""Rows that must stay in train because they are tied to a training row that is now gone."""

from collections.abc import Iterable, Sequence

from kinsplit.core.arrays import Records
from kinsplit.core.schema import TRAIN
from kinsplit.engine import Bucket, Executor, Matches, Ranges, Shuffle, join_into
from kinsplit.features.history import history_files
from kinsplit.features.history.history_files import ENTRY, FinishedFile
from kinsplit.features.history.previous import Previous
from kinsplit.stages.components import key_lookup
from kinsplit.stages.components.key_lookup import VALUE, KeySalts
from kinsplit.stages.components.known_pairs import END
from kinsplit.stages.members import RowSource


def in_all_forms(source: RowSource) -> Ranges:
    """Return a partition's key values, in every form that an earlier run may have stored."""
    return source.files.keys + source.files.aliases


def by_values(
    executor: Executor, naming: KeySalts, previous: Previous, sources: Sequence[RowSource]
) -> Iterable[Bucket]:
    """Return, for each partition, its key values that were in train, for `key_lookup.found`."""
    files, keys = previous.in_all(history_files.VALUES), [*map(in_all_forms, sources)]
    if not (naming.keys and files):
        return [Bucket([], VALUE)] * len(sources)
    to = key_lookup.by_value(executor.budget, keys, history_files.value_count(files))
    trained = to.map(executor, "old-values", trained_values, zip(files))
    return key_lookup.look_up(executor, keys, naming, to, trained)


def trained_values(file: FinishedFile) -> Records:
    """Return the distinct `VALUE` records in a history's file of key values."""
    return key_lookup.distinct(history_files.hashes_in(file.table()))


def by_known_pairs(
    executor: Executor, dangling: Ranges, absent: Sequence[Ranges], sources: Sequence[RowSource]
) -> Iterable[Bucket]:
    """Return, for each partition, the `END` records whose partner was in train and is absent.

    `absent` has the `ENTRY` records of each bucket of ids.
    """
    if not (dangling and any(absent)):
        return [Bucket([], END)] * len(sources)
    by_id = Shuffle(END, len(absent), executor.budget.fan_out, "hash")
    gone, ends = [Bucket(r, ENTRY) for r in absent], by_id.stored(executor, "partners", dangling)
    back = Shuffle.by_position(executor.budget, END, sources)
    return join_into(back, executor, "join-partners", gone, ends, _with_trained_partner)


def _with_trained_partner(matches: Matches) -> Records:
    gone, ends = matches.pairs()
    return ends.compress(gone["limit"] == TRAIN)
