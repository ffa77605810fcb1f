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
from kinsplit.groups.past import Mark, Place, is_held_out
from kinsplit.incremental import codes, fits, key_names, ledger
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
from kinsplit.output.manifest import Private
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.keys import KEYED
from kinsplit.reading.listing import Listing
from kinsplit.runtime import exchange
from kinsplit.runtime.digests import digest
from kinsplit.runtime.exchange import Exchange, Parcel, Spill, flatten
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.seal.deleted import Deleted
from kinsplit.seal.rounds import Sealed
from kinsplit.search.fit import Fit
from kinsplit.search.stage import CELL

#: Entries in a file of absent ids, and values in one of those that trained.
_FILE_ROWS = 2**19


class Remembered(NamedTuple):
    files: list[Staged]
    private: list[Private]
    #: Of each held-out set.
    fingerprints: dict[str, str]
    #: Rows by split and what became of them, as in "test kept".
    changes: dict[str, int]
    #: The ids that have trained, and of whose vectors the history has no code.
    unseen_rows: int


class Searched(NamedTuple):
    fit: Fit
    #: The corpus's rows when it was made.
    fitted_rows: int
    #: For each block, each row's nearest `CELL` and its code.
    cells: list[list[Parcel]]
    codes: list[list[Parcel]]


class Chain(NamedTuple):
    """What a run knows of the chain that it begins or continues."""

    previous: Previous | None
    blocks: list[Tied]
    #: `ENTRY` records of the ids that the corpus now lacks.
    absent: list[Parcel]
    search: Searched | None
    deleted: Deleted
    #: For each block, the rows that `--forget` lists, as `INDEX`.
    forgotten: Sequence[list[Parcel]] = ()


class _Written(NamedTuple):
    files: list[Staged]
    #: The codes of hidden rows that have trained. Their file would show their place.
    hidden_codes: list[Parcel]
    unseen_rows: int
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
    code_file_rows: int,
) -> Remembered:
    previous, search, picks = chain.previous, chain.search, sealed.assignment.picks
    old_values = previous.in_all(ledger.VALUES) if previous else []
    by_value = lookup.plan(
        stage.budget, [own.files for own in chain.blocks], ledger.value_count(old_values)
    )
    hidden_files = hidden.file_count(hidden_rows, corpus.block_rows)
    by_id = Exchange(ENTRY, hidden_files, stage.budget.fan_out) if job.vault else None
    files = stage.one("fit", fits.keep, search.fit, job.output) if search else []
    coder = next((codes.coder_number(f.file) for f in files if f.file.path == ledger.CODER), 0)

    def block_codes(number: int) -> codes.BlockCodes | None:
        if not search:
            return None
        forgotten = chain.forgotten[number] if chain.forgotten else []
        layout = (number * codes.files_per_block(corpus.block_rows, code_file_rows), code_file_rows)
        parcels = (search.codes[number], forgotten)
        return codes.BlockCodes(search.fit, coder, corpus.width, *parcels, *layout)

    jobs = [
        (
            block,
            tied,
            sealed.rows_of(n),
            search.cells[n] if search else [],
            block_codes(n),
            sealed.assignment,
            by_value,
            by_id,
            job.output,
        )
        for n, (block, tied) in enumerate(zip(sealed.blocks, chain.blocks, strict=True))
    ]
    written = stage.map("remember", _write_rows, jobs)
    files += flatten(own.files for own in written)
    deleted = Deleted(
        [*chain.deleted.codes, *flatten(own.hidden_codes for own in written)],
        [(number, url) for number, url in chain.deleted.coders if number != coder],
    )
    files += codes.write_deleted(stage, job.output, deleted, corpus.width)
    absent = enumerate(exchange.batches(chain.absent, min(_FILE_ROWS, corpus.block_rows)))
    unplaced = [(ledger.ABSENT_ROWS, *batch, job.output) for batch in absent]
    if by_id:
        buckets = enumerate(by_id.deliver(stage, "hidden", flatten(own.hidden for own in written)))
        unplaced += [(ledger.HIDDEN_ROWS, n, own, job.output) for n, own in buckets if own]
    by_hash = stage.map("absent", _write_by_hash, unplaced)
    files += [file for file, _, _ in by_hash]
    private = flatten(parts for _, parts, _ in by_hash)
    unseen_rows = sum(own.unseen_rows for own in written) + sum(rows for _, _, rows in by_hash)

    sent = stage.map("old-values", offer_values, [(file, by_value) for file in old_values])
    values = by_value.deliver(stage, "values", flatten([*sent, *(own.values for own in written)]))
    filled = ((number, own, job.output) for number, own in enumerate(values) if own)
    files += flatten(stage.map("values", _write_values, filled))

    proof = None
    if search and job.threshold and sealed.share == 1:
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
        key_forms=sorted({corpus.recipe.key_form, *(previous.key_forms if previous else ())}),
        code_file_rows=code_file_rows,
        former_keys=key_names.former_names(job, previous),
    )
    files.append(stage.one("state", _write_state, state, job.output))
    sums = np.array([own.sums for own in written], np.uint64).sum(axis=0).tolist()
    changes: Counter[str] = Counter()
    for own in written:
        changes.update(own.changes)
    fingerprints = {pick.name: digest(sums[pick.split]) for pick in picks}
    return Remembered(files, private, fingerprints, dict(changes), unseen_rows * job.has_vectors)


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
    block_codes: codes.BlockCodes | None,
    assignment: Assignment,
    by_value: Exchange,
    hidden_by_id: Exchange | None,
    output: str,
) -> _Written:
    rows, hashes = block.load(), tied.files.load_hashes()
    split, is_giant = assignment.judge(rows).split, rows.group_rows > MOST_CARRIED_ROWS
    place, limit = _places(rows, split, assignment)
    is_carried = (rows.group_rows > 1) & ~is_giant & bool(tied.vectors)
    identities = tied.identities(task)
    entries = records(
        ENTRY,
        hash=hashes,
        digest=np.where(is_giant | (rows.group_cut > 0), NO_DIGEST, identities["digest"]),
        signature=identities["signature"],
        group=np.where(is_carried, rows.group, ALONE),
        cell=exchange.load(cells, CELL) if cells else 0,
        place=place,
        limit=limit,
        split=split,
        used=np.minimum(rows.past["used"], split),
        fold=rows.past["fold"],
        memory=rows.past["memory"],
    )
    if assignment.folds:
        entries["fold"][split == TRAIN] = assignment.fold_of(rows)[split == TRAIN]
    entries["sealed"][exchange.load(sealed, INDEX)] = True
    # Only then has this run compared it with every row that trains.
    is_whole = is_held_out(assignment.group_splits(rows)) & (rows.group_cut == 0)
    entries["clear"] = rows.past["clear"] & entries["sealed"] & (is_whole | is_held_out(split))
    is_hidden = manifest.placed(assignment, True, rows)[1] if hidden_by_id else split < 0
    files, hidden_codes = list[Staged](), list[Parcel]()
    part = f"part-{tied.block.number:05}.parquet"
    if block_codes:
        files, hidden_codes = codes.write_block(
            task, output, block_codes, entries, rows.bad, is_hidden
        )
    unseen_rows = int(np.sum(codes.are_unseen(entries) & ~is_hidden))
    table, hidden_spills = ledger.of_entries(entries), []
    if hidden_by_id:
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
        [*files, manifest.write_parquet(task, output, ledger.ROWS + part, table)],
        hidden_codes,
        unseen_rows,
        lookup.send(by_value, task.url("values"), values, 0),
        hidden_spills,
        np.unique(rows.group[is_giant]).tolist(),
        [[0, 0], *(hashes[split == code].sum(axis=0).tolist() for code in range(1, EXCLUDED))],
        changes,
    )


def _write_by_hash(
    task: Task, folder: str, number: int, parcels: Sequence[Parcel], output: str
) -> tuple[Staged, list[Private], int]:
    """Also returns the vault's copy of hidden entries, and how many of the rows are unseen."""
    entries, name = exchange.load(parcels, ENTRY), f"part-{number:05}.parquet"
    private: list[Private] = []
    entries = entries.take(np.argsort(entries["hash"][:, 0]))
    if folder == ledger.HIDDEN_ROWS:
        whole = (ledger.of_entries(entries), np.ones(len(entries), bool))
        _, private = manifest.set_aside(task, f"{ledger.IN_VAULT}/{name}", *whole)
        entries["signature"], entries["clear"] = 0, False
    file = manifest.write_parquet(task, output, folder + name, ledger.of_entries(entries))
    return file, private, int(codes.are_unseen(entries).sum())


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
