"""Staging the `history` folder, and counting how each split differs from the previous run's."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kinsplit.arrays import INDEX, Array, records
from kinsplit.assignment import rules
from kinsplit.assignment.rules import EXCLUDED, SPLITS, TRAIN, Assignment, Pick
from kinsplit.assignment.sizing import MOST_SIZE_ERROR
from kinsplit.groups import lookup
from kinsplit.groups.lookup import VALUE
from kinsplit.groups.members import Grouped, Members
from kinsplit.groups.past import Mark, Place
from kinsplit.incremental import fits, ledger
from kinsplit.incremental.bound import offer_values
from kinsplit.incremental.ledger import (
    ALONE,
    ENTRY,
    MOST_CARRIED_ROWS,
    NO_DIGEST,
    HeldOut,
    Proof,
    State,
)
from kinsplit.incremental.previous import Previous, id_shards
from kinsplit.incremental.ties import Tied
from kinsplit.job import Job
from kinsplit.output import hidden, manifest
from kinsplit.output.files import Staged, stage_file
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.keys import KEYED
from kinsplit.reading.listing import Listing
from kinsplit.runtime import exchange
from kinsplit.runtime.digests import digest
from kinsplit.runtime.exchange import Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal.rounds import Sealed
from kinsplit.search.fit import Fit
from kinsplit.search.stage import CELL

#: Entries in a file of absent ids, and values in one of those that trained.
_FILE_ROWS = 2**19


class Remembered(NamedTuple):
    files: list[Staged]
    #: Of each held-out set.
    fingerprints: dict[str, str]
    #: Rows by split and what became of them, as in "test kept".
    changes: dict[str, int]


class Searched(NamedTuple):
    fit: Fit
    #: The corpus's rows when it was made.
    fitted_rows: int
    #: For each block, each row's nearest `CELL`.
    cells: list[list[Parcel]]


class Chain(NamedTuple):
    """What a run knows of the chain that it begins or continues."""

    previous: Previous | None
    blocks: list[Tied]
    #: `ENTRY` records of the ids that the corpus now lacks.
    absent: list[Parcel]
    search: Searched | None


class _Written(NamedTuple):
    file: Staged
    values: list[Spill]
    hidden: list[Spill]
    giants: list[int]
    #: For each split, the sums of its ids' two hash words.
    sums: list[list[int]]
    changes: dict[str, int]


def remember(
    stage: Stage,
    job: Job,
    corpus: Corpus,
    listing: Listing,
    sealed: Sealed,
    chain: Chain,
    hidden_rows: int,
) -> Remembered:
    previous, search, picks = chain.previous, chain.search, sealed.assignment.picks
    old_values = previous.under(ledger.VALUES) if previous else []
    by_value = lookup.plan(
        stage.budget, [own.files for own in chain.blocks], ledger.value_count(old_values)
    )
    hidden_files = hidden.file_count(hidden_rows, corpus.block_rows)
    by_id = Exchange(ENTRY, hidden_files, stage.budget.fan_out) if job.vault else None
    jobs = [
        (
            block,
            tied,
            sealed.rows_of(n),
            search.cells[n] if search else [],
            sealed.assignment,
            by_value,
            by_id,
            job.output,
        )
        for n, (block, tied) in enumerate(zip(sealed.blocks, chain.blocks, strict=True))
    ]
    written = stage.map("remember", _write_rows, jobs)
    files = [own.file for own in written]
    absent = enumerate(exchange.batches(chain.absent, min(_FILE_ROWS, corpus.block_rows)))
    unplaced = [(ledger.ABSENT_ROWS, *batch, job.output) for batch in absent]
    if by_id:
        buckets = enumerate(by_id.deliver(stage, "hidden", flatten(own.hidden for own in written)))
        unplaced += [(ledger.HIDDEN_ROWS, n, own, job.output) for n, own in buckets if own]
    files += stage.map("absent", _write_by_hash, unplaced)

    sent = stage.map("old-values", offer_values, [(file, by_value) for file in old_values])
    values = by_value.deliver(stage, "values", flatten([*sent, *(own.values for own in written)]))
    filled = ((number, own, job.output) for number, own in enumerate(values) if own)
    files += flatten(stage.map("values", _write_values, filled))

    proof = None
    if search and job.threshold and sealed.share == 1:
        files += stage.one("fit", fits.keep, search.fit, job.output)
        proof = Proof(
            method=ledger.METHOD,
            threshold=job.threshold,
            search_recall=job.search_recall,
            fitted_rows=search.fitted_rows,
        )
    state = State(
        id=None if job.positional_ids else job.id,
        dimensions=corpus.width,
        is_timed=bool(job.time),
        proof=proof,
        sets={pick.name: _held_out(job, pick) for pick in picks},
        folds=job.folds,
        fold_cutoffs=list(folds.cutoffs) if (folds := sealed.assignment.folds) else [],
        block_rows=corpus.block_rows,
        starts={own.name: int(n) for own, n in zip(corpus.shards, corpus.starts, strict=False)},
        giants=sorted({*flatten(own.giants for own in written)}),
        shards=id_shards(job, listing, previous),
        typings=corpus.recipe.typings,
        key_forms=sorted({corpus.recipe.key_form, *(previous.state.key_forms if previous else ())}),
    )
    files.append(stage.one("state", _write_state, state, job.output))
    sums = np.array([own.sums for own in written], np.uint64).sum(axis=0).tolist()
    changes: Counter[str] = Counter()
    for own in written:
        changes.update(own.changes)
    return Remembered(files, {p.name: digest(sums[p.split]) for p in picks}, dict(changes))


def _held_out(job: Job, pick: Pick) -> HeldOut:
    # Whole groups seldom add up to a given size, and the next run must not top up the difference.
    rows = pick.need.rows
    is_met = pick.limit != "scarce" and pick.rows >= (1 - MOST_SIZE_ERROR) * rows
    enough = min(rows, pick.rows) if is_met else rows
    cutoff = pick.window.start if job.time else None
    return HeldOut(
        is_fixed=pick.limit == "fixed",
        cutoff=cutoff,
        size=getattr(job, f"{pick.name}_size"),
        rows=rows,
        enough_rows=enough,
    )


def _places(rows: Members, split: Array, assignment: Assignment) -> tuple[Array, Array]:
    """Each row's place and limit after this run."""
    place, is_kept, is_retired = rows.past["place"].copy(), split != EXCLUDED, rules.retired(rows)
    place[place == Place.NEW.value] = Place.ADDED if assignment.keeps_sets else Place.UNUSED
    place[is_kept], place[is_retired] = split[is_kept], Place.RETIRED
    # A row that was tied to one that trained is never held out, even after that one has gone.
    limit = np.minimum(rows.past["limit"], np.where(rules.bridged(rows), rows.group_mark, split))
    limit[(rows.group_mark == Mark.TRAIN.value) | assignment.trains(rows)] = Place.TRAIN
    return place, limit


def _write_rows(
    task: Task,
    block: Grouped,
    tied: Tied,
    sealed: Sequence[Parcel],
    cells: Sequence[Parcel],
    assignment: Assignment,
    by_value: Exchange,
    hidden_by_id: Exchange | None,
    output: str,
) -> _Written:
    rows, hashes = block.load(), tied.files.load_hashes()
    split, is_giant = assignment.judge(rows).split, rows.group_rows > MOST_CARRIED_ROWS
    place, limit = _places(rows, split, assignment)
    is_carried = (rows.group_rows > 1) & ~is_giant & bool(tied.vectors)
    entries = records(
        ENTRY,
        hash=hashes,
        digest=np.where(is_giant | (rows.group_cut > 0), NO_DIGEST, tied.digests(task)),
        group=np.where(is_carried, rows.group, ALONE),
        cell=exchange.load(cells, CELL) if cells else 0,
        place=place,
        limit=limit,
        split=split,
        used=np.minimum(rows.past["used"], split),
        fold=rows.past["fold"],
    )
    if assignment.folds:
        entries["fold"][split == TRAIN] = assignment.fold_of(rows)[split == TRAIN]
    entries["sealed"][exchange.load(sealed, INDEX)] = True
    path = f"{ledger.ROWS}part-{tied.block.number:05}.parquet"
    table, hidden_spills = ledger.of_entries(entries), []
    if hidden_by_id:
        is_hidden = manifest.placed(assignment, True, rows)[1]
        table = table.append_column("position", [tied.block.positions]).filter(~is_hidden)
        entries = entries.compress(is_hidden)
        entries["digest"], entries["cell"] = NO_DIGEST, 0
        entries["bucket"] = entries["hash"][:, 0] % hidden_by_id.buckets
        hidden_spills = hidden_by_id.send(task.url("hidden"), entries)

    keyed = exchange.load(tied.files.keys, KEYED)
    keyed = keyed.compress(place[keyed["position"] - tied.block.start] == Place.TRAIN.value)
    values = lookup.Naming(tied.keys).of(keyed)
    was, is_bridged, changes = rows.past["was"], rules.bridged(rows), {}
    for code, name in enumerate(SPLITS[:EXCLUDED]):
        changes[f"{name} kept"] = int(np.sum((was == code) & (split == code)))
        changes[f"{name} retired"] = int(np.sum((was == code) & is_bridged))
    changes["bridged"] = int(is_bridged.sum())
    return _Written(
        manifest.write_parquet(task, output, path, table),
        lookup.send(by_value, task.url("values"), values, 0),
        hidden_spills,
        np.unique(rows.group[is_giant]).tolist(),
        [[0, 0], *(hashes[split == code].sum(axis=0).tolist() for code in range(1, EXCLUDED))],
        changes,
    )


def _write_by_hash(
    task: Task, folder: str, number: int, parcels: Sequence[Parcel], output: str
) -> Staged:
    entries = exchange.load(parcels, ENTRY)
    table = ledger.of_entries(entries.take(np.argsort(entries["hash"][:, 0])))
    return manifest.write_parquet(task, output, f"{folder}part-{number:05}.parquet", table)


def _write_values(task: Task, number: int, parcels: Sequence[Parcel], output: str) -> list[Staged]:
    hashes = lookup.distinct(exchange.load(parcels, VALUE))["hash"]
    return [
        manifest.write_parquet(
            task,
            output,
            f"{ledger.VALUES}part-{number:05}-{start // _FILE_ROWS:03}.parquet",
            ledger.of_hashes(hashes[start : start + _FILE_ROWS]),
        )
        for start in range(0, len(hashes), _FILE_ROWS)
    ]


def _write_state(task: Task, state: State, output: str) -> Staged:
    return stage_file(task, output, ledger.STATE, state.model_dump_json().encode())
