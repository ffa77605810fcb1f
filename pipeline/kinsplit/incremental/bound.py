"""Rows that must train although no row of their group has: what they are tied to is gone."""

from collections.abc import Iterable, Sequence

from kinsplit.arrays import find
from kinsplit.groups import lookup
from kinsplit.groups.known import END
from kinsplit.groups.past import Place
from kinsplit.incremental import ledger
from kinsplit.incremental.ledger import ENTRY, Kept
from kinsplit.incremental.previous import Previous
from kinsplit.incremental.ties import Tied
from kinsplit.runtime import exchange
from kinsplit.runtime.exchange import Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task


def by_values(
    stage: Stage, naming: lookup.Naming, previous: Previous, blocks: Sequence[Tied]
) -> Iterable[list[Parcel]]:
    """For each block, what `lookup.found` needs to find its rows with a value that trained."""
    files = previous.in_all(ledger.VALUES)
    if not (naming.keys and files):
        return [[] for _ in blocks]
    own, listed = [tied.in_all_forms for tied in blocks], ledger.value_count(files)
    to = lookup.plan(stage.budget, own, listed)
    sent = flatten(stage.map("offer-values", offer_values, [(file, to) for file in files]))
    return lookup.look_up(stage, own, naming, to, sent)


def offer_values(task: Task, file: Kept, to: Exchange) -> list[Spill]:
    return lookup.send(to, task.url("values"), ledger.hashes_in(file.table()), 0)


def by_known_pairs(
    stage: Stage, dangling: Sequence[Parcel], absent: Sequence[list[Parcel]], blocks: Sequence[Tied]
) -> Iterable[list[Parcel]]:
    """For each block, the `END` records whose partner has trained and is now absent.

    `absent` has the `ENTRY` records of each bucket of ids.
    """
    if not (dangling and any(absent)):
        return [[] for _ in blocks]
    by_id, by_block = (Exchange(END, len(own), stage.budget.fan_out) for own in (absent, blocks))
    most = stage.budget.task_bytes // (2 * END.itemsize)
    sent = stage.map("ask-partners", _ask, [(b, by_id) for b in exchange.batches(dangling, most)])
    jobs = (
        (gone, batch, blocks[0].block.stop, by_block)
        for gone, asked in zip(absent, by_id.deliver(stage, "partners", flatten(sent)), strict=True)
        for batch in exchange.batches(asked, most)
    )
    return by_block.deliver(stage, "bound", flatten(stage.map("meet-partners", _meet, jobs)))


def _ask(task: Task, parcels: Sequence[Parcel], to: Exchange) -> list[Spill]:
    ends = exchange.load(parcels, END)
    ends["bucket"] = ends["partner"] % to.buckets
    return to.send(task.url("ends"), ends)


def _meet(
    task: Task, absent: Sequence[Parcel], asked: Sequence[Parcel], block_rows: int, to: Exchange
) -> list[Spill]:
    gone, ends = exchange.load(absent, ENTRY), exchange.load(asked, END)
    trained = gone["hash"][gone["limit"] == Place.TRAIN.value, 0]
    ends = ends.compress(find(trained, ends["partner"])[1])
    ends["bucket"] = ends["position"] // block_rows
    return to.send(task.url("ends"), ends)
