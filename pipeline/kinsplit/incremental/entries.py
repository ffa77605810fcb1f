"""Reading the earlier outputs' entries, and merging those that several have of one id."""

from typing import NamedTuple

import numpy as np

from kinsplit.arrays import Mask, Records, first_equal, run_heads
from kinsplit.groups.past import ABSENT, NO_FOLD, Place
from kinsplit.incremental import ledger
from kinsplit.incremental.codes import files_per_block
from kinsplit.incremental.ledger import ALONE, ENTRY, NO_DIGEST, Kept
from kinsplit.incremental.previous import Previous
from kinsplit.runtime.exchange import Exchange, Spill
from kinsplit.runtime.tasks import Task
from kinsplit.seal.deleted import deleted_dtype

#: What the entries of a merged split say in place of their own values.
_BLANK = {"place": Place.UNUSED, "split": ABSENT, "fold": NO_FOLD, "group": ALONE}
_BLANK |= {"digest": NO_DIGEST}


class EntryFile(NamedTuple):
    file: Kept
    #: The position of its first row, the number of its first file of codes, and the rows of each.
    start: int = 0
    code_file: int = 0
    code_file_rows: int = 1
    is_merged: bool = False


def size_in_memory(split: Previous) -> int:
    """The bytes of its entries and its deleted codes."""
    chain, code_bytes = split.report.previous, deleted_dtype(split.state.dimensions).itemsize
    absent, deleted = (chain.absent_rows, chain.deleted_codes) if chain else (0, 0)
    return (split.report.inputs.rows + absent) * ENTRY.itemsize + deleted * code_bytes


def files(previous: Previous) -> list[EntryFile]:
    """Those of the split that is continued come first."""
    found, code_files = [], 0
    for split in previous.splits:
        is_merged = split is not previous
        block_rows, file_rows = split.state.block_rows, split.state.code_file_rows
        for number, file in enumerate(split.under(ledger.ROWS)):
            first = code_files + number * files_per_block(block_rows, file_rows)
            found.append(EntryFile(file, number * block_rows, first, file_rows, is_merged))
        hidden = split.private or split.under(ledger.HIDDEN_ROWS)
        unplaced = [*split.under(ledger.ABSENT_ROWS), *hidden]
        found += [EntryFile(file, is_merged=is_merged) for file in unplaced]
        code_files += len(split.under(ledger.CODES))
    return found


def send_by_id(task: Task, source: EntryFile, to: Exchange) -> list[Spill]:
    entries = ledger.entries_in(table := source.file.table())
    has_gaps = "position" in table.column_names
    entries["position"] = table["position"] if has_gaps else source.start + np.arange(len(entries))
    coded = np.flatnonzero(entries["has_code"])
    numbers = (entries["position"][coded] - source.start) // source.code_file_rows
    entries["code_file"][coded] = source.code_file + numbers
    entries["code_row"][coded] = np.arange(len(coded)) - run_heads(numbers)
    for name, value in _BLANK.items() if source.is_merged else ():
        entries[name] = value
    entries["bucket"] = entries["hash"][:, 0] % to.buckets
    return to.send(task.url("entries"), entries)


def merged(entries: Records) -> tuple[Records, Mask]:
    """Each id's first entry, with what all its entries say of training, and which those are."""
    first = first_equal(*entries["hash"].T)
    for name, combine in (("limit", np.minimum), ("used", np.minimum), ("memory", np.maximum)):
        combine.at(entries[name], first, entries[name].copy())
    entries["place"][entries["used"] == Place.TRAIN.value] = Place.TRAIN
    is_first = first == np.arange(len(entries))
    return entries.compress(is_first), is_first
