"""The rows stage: read the metadata once, check the ids, and keep what later stages need."""

import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.arrays import Ints, Mask, Records, rank_within, records, run_starts
from kinsplit.errors import InputError
from kinsplit.job import Job
from kinsplit.reading import classes, clocks, frames, keys, tags, times, values
from kinsplit.reading.classes import SAMPLED
from kinsplit.reading.clocks import Days, Doubts
from kinsplit.reading.columns import Column
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.frames import Frame, View
from kinsplit.reading.recipe import Recipe
from kinsplit.reading.row_files import RowFiles, row_dtype
from kinsplit.reading.scope import WITHOUT_IDS
from kinsplit.reading.shards import Block
from kinsplit.reading.times import UNDATED, Loose
from kinsplit.runtime import exchange, scratch
from kinsplit.runtime.exchange import BUCKET, Exchange, Parcel, Spill
from kinsplit.runtime.tasks import Stage, Task

#: The hash of a row's id.
HASHED = np.dtype([("hash", np.uint64, 2), ("position", np.int64), BUCKET], align=True)


class Read(NamedTuple):
    blocks: list[RowFiles]
    doubts: Doubts
    #: The rows whose label only spells no value, and the class columns with multi-hot lists.
    na_labels: int
    multi_hot: list[int]


class _Scan(NamedTuple):
    """What a block's task needs to know of the job and the corpus."""

    recipe: Recipe
    time_format: str | None
    zone: str
    ids: Exchange
    aliases: Sequence[keys.Alias]
    #: The reading of loose times. None takes the first that fits the block.
    reading: str | None = None
    #: The class columns with multi-hot lists. None takes those that look so in the block.
    multi_hot: Sequence[int] | None = None


class _Scanned(NamedTuple):
    files: RowFiles
    ids: list[Spill]
    kept_rows: int
    loose: Loose | None
    na_labels: int
    #: As `classes.flag_count` gives them, for the class columns in which the block has lists.
    flag_counts: dict[int, int]

    def fits(self, scan: _Scan) -> bool:
        """Whether what the block guessed is what the whole corpus has shown."""
        guesses = self.flag_counts.items()
        is_right = all(bool(count) == (n in (scan.multi_hot or ())) for n, count in guesses)
        return is_right and (not self.loose or self.loose.readings[0] == scan.reading)


def read_rows(
    stage: Stage,
    job: Job,
    corpus: Corpus,
    joined: Sequence[Sequence[str]],
    aliases: Sequence[keys.Alias] = (),
) -> Read:
    """Raises `InputError` on a missing or repeated id, or a time that is bad or ambiguous."""
    budget = stage.budget
    ids = Exchange(HASHED, budget.parts(corpus.rows * HASHED.itemsize), budget.fan_out)
    scan = _Scan(corpus.recipe, job.time_format, job.time_zone, ids, aliases)
    blocks = list(zip(corpus.blocks, joined, strict=True))
    scanned = stage.map("scan", _scan, [(*block, scan) for block in blocks])
    if not sum(own.kept_rows for own in scanned):
        raise InputError(f"No row passes --where {' and '.join(map(repr, job.where))}.")
    if loose := [own.loose for own in scanned if own.loose]:
        scan = scan._replace(reading=_one_reading(job, corpus, loose))
    scan = scan._replace(multi_hot=(multi_hot := _multi_hot(corpus.recipe, scanned)))
    again = [n for n, own in enumerate(scanned) if not own.fits(scan)]
    rescanned = stage.map("rescan", _scan, [(*blocks[n], scan) for n in again]) if again else []
    for n, own in zip(again, rescanned, strict=True):
        scanned[n] = own

    files = [own.files for own in scanned]
    buckets = ids.deliver(stage, "ids", exchange.flatten(own.ids for own in scanned))
    for repeats, moved in stage.map("check-ids", _check_ids, [(own,) for own in buckets]):
        if repeats:
            raise _repeated_id(job, corpus, joined, repeats[0])
        for position, tag in moved:
            block, row = divmod(position, corpus.block_rows)
            files[block].moved_tags.append((row, tag))
    for number, described in enumerate(corpus.recipe.classes):
        if described.kind == "number":
            jobs = [(block, number) for block in files]
            edges = classes.bin_edges(stage.fold("bins", _numbers, jobs, classes.sample)["value"])
            files = [block._replace(edges=block.edges | {number: edges}) for block in files]
    doubts = Doubts()
    if job.time and not job.trust_times:
        doubts = _doubts(stage, corpus, files, job.time_zone)
        times_at = clocks.as_edges(doubts.undated_days, job.time_zone)
        files = [block._replace(undated_edges=times_at) for block in files]
    return Read(files, doubts, sum(own.na_labels for own in scanned), multi_hot)


def _multi_hot(recipe: Recipe, scanned: Sequence[_Scanned]) -> list[int]:
    found = []
    for number, described in enumerate(recipe.classes):
        counts = {own.flag_counts[number] for own in scanned if number in own.flag_counts}
        if len(counts) == 1 and 0 not in counts:
            found.append(number)
        elif counts:
            classes.check_not_flags(described)
    return found


def _doubts(stage: Stage, corpus: Corpus, files: Sequence[RowFiles], zone: str) -> Doubts:
    days = stage.fold("days", _days, [(own, zone) for own in files], clocks.combine)
    written_day = clocks.LAST_KNOWN_DAY
    if days.day.max(initial=written_day) > written_day:
        blocks = [block for table in (corpus, *corpus.sides) for block in table.blocks]
        jobs = [([piece.url for piece in block.pieces],) for block in blocks]
        written_day = stage.fold("written", clocks.last_written_day, jobs, lambda parts: max(parts))
    return clocks.doubts(days, written_day)


def example(
    corpus: Corpus, joined: Sequence[Sequence[str]], view: View, position: int
) -> tuple[Block, View, Sequence[str], int]:
    """The arguments with which `frames.spell_row` reads one row."""
    block, row = divmod(position, corpus.block_rows)
    if joined[block]:
        return corpus.blocks[block], view, joined[block], row
    return corpus.span(position, position + 1), view, (), 0


def _one_reading(job: Job, corpus: Corpus, found: list[Loose]) -> str:
    readings = [] if job.time_format else list(times.READINGS)
    for own in found:
        readings = [reading for reading in readings if reading in own.readings]
        if not readings:
            break
    if len(readings) == 1:
        return readings[0]
    own = found[0] if readings else own
    if job.time_format:
        problem = f"does not fit --time-format {job.time_format!r}. Correct it, or pass --missing"
    elif readings:
        problem = f"can be read as {' or as '.join(readings)}. {times.advice(own.example)}"
    else:
        problem = f"is not a time, or not in the form of the others. {times.advice(own.example)}"
    place = f"{corpus.place(own.position)}, column {job.time!r} (--time)"
    raise InputError(f"{place}: {own.example!r} {problem}.")


def _numbers(files: RowFiles, column: int) -> Records:
    rows = files.load()
    own = records(SAMPLED, tag=rows["tag"], value=rows["classes"][:, column].view(np.float64))
    return classes.sample([own.compress(rows["labelled"])])


def _days(files: RowFiles, zone: str) -> Days:
    rows = files.load()
    dated = rows["time"][~rows["filtered"] & (rows["time"] != UNDATED)]
    return clocks.count(times.local_days(dated, zone))


def _ids(frame: Frame, column: Column | None) -> tuple[pa.Array, pa.Array]:
    """The ids, and their spellings."""
    if column is None:
        numbers = pa.array(np.arange(frame.start, frame.start + frame.rows)).cast(pa.string())
        ids = pc.binary_join_element_wise(frame.piece.name, numbers, ":")
        return ids, values.as_bytes(ids)
    spelled = frame.spelled(column)
    if spelled.null_count:
        row = frame.start + pc.index(spelled.is_null(), True).as_py()
        raise InputError(
            f"{frame.piece.url}, row {row}: the id {column.what} is empty. "
            f"Fill it in, or name another column with --id. {WITHOUT_IDS}"
        )
    return frame.cells(column), spelled


def _read_frame(frame: Frame, scan: _Scan) -> pa.Table:
    """The frame's values, in types that are the same for every shard."""
    recipe = scan.recipe
    ids, spelled = _ids(frame, recipe.id)
    table = {"id": values.converted(ids, spelled, recipe.id_type), "id_spelled": spelled}
    table["kept"] = frame.kept
    table |= {name: frame.values(own).fill_null(False) for name, own in recipe.conditions.items()}
    for number, own in enumerate(recipe.classes):
        read, is_na = classes.read(frame, own)
        table[f"class_{number}"] = read
        if own.column is (recipe.label and recipe.label.column):
            table["label"] = read if own.kind == "list" else classes.as_label(frame, own, read)
            table["is_na"] = pc.and_(is_na, frame.kept)
    for number, key in enumerate(recipe.keys):
        table |= {f"key_{number}_{n}": keys.read_part(frame, part) for n, part in enumerate(key)}
    if recipe.time:
        table["time"], table["loose"] = times.read(
            frame.cells(recipe.time), scan.time_format, scan.zone
        )
    return pa.table(table)


def _times(table: pa.Table, block: Block, scan: _Scan) -> tuple[Ints, Loose | None]:
    if not scan.recipe.time:
        return np.full(len(table), UNDATED), None
    # A filtered row's time decides nothing, so it need not be readable, and is left out.
    own, loose = np.where(table["kept"].to_numpy(), table["time"].to_numpy(), UNDATED), None
    rows = np.flatnonzero(pc.and_(table["loose"].is_valid(), table["kept"]))
    if len(rows):
        text = table["loose"].take(rows).combine_chunks()
        own[rows], loose = times.read_loose(text, block.start + rows, scan.reading, scan.zone)
    if days := clocks.days_among(scan.recipe.time.missing):
        rows = np.flatnonzero(own != UNDATED)
        own[rows[np.isin(times.local_days(own[rows], scan.zone), days)]] = UNDATED
    return own, loose


def _with_listed_labels(table: pa.Table, scan: _Scan) -> tuple[pa.Table, dict[int, int]]:
    """The table with the labels that its lists stand for, and the block's `flag_counts`."""
    columns, counts = dict(zip(table.column_names, table.columns, strict=True)), {}
    for number, described in enumerate(scan.recipe.classes):
        if described.kind != "list":
            continue
        cells = table[name := f"class_{number}"].combine_chunks()
        if (count := classes.flag_count(cells)) is not None:
            counts[number] = count
        are_flags = bool(count) if scan.multi_hot is None else number in scan.multi_hot
        columns[name] = labels = classes.labels_in(cells, are_flags=are_flags)
        if described.column is (scan.recipe.label and scan.recipe.label.column):
            columns["label"] = classes.as_label_lists(described, cells if are_flags else labels)
    return pa.table(columns), counts


def _scan(task: Task, block: Block, joined: Sequence[str], scan: _Scan) -> _Scanned:
    recipe = scan.recipe
    view = View(recipe.columns, recipe.where)
    table = pa.concat_tables(_read_frame(own, scan) for own in frames.frames(block, view, joined))
    table, flag_counts = _with_listed_labels(table, scan)

    def column(name: str) -> pa.Array:
        return table[name].combine_chunks()

    hashes, kept = values.hash128(column("id_spelled")), table["kept"].to_numpy()
    own_times, loose = _times(table, block, scan)
    passes: dict[str, Mask] = defaultdict(lambda: np.zeros(len(kept), bool))
    passes.update({name: kept & table[name].to_numpy() for name in recipe.conditions})
    has_label = table["label"].is_valid().to_numpy() if recipe.label else True
    rows = records(
        row_dtype(len(recipe.classes)),
        tag=tags.tags_of(hashes),
        time=own_times,
        labelled=kept & has_label & ~passes["train_only"],
        filtered=~kept,
        train_only=passes["train_only"],
        fixed=np.where(passes["test_where"], 2, passes["validation_where"]),
    )
    class_names = [f"class_{number}" for number in range(len(recipe.classes))]
    lists = {}
    for number, (name, own) in enumerate(zip(class_names, recipe.classes, strict=True)):
        if own.kind == "number":
            rows["classes"][:, number] = table[name].to_numpy().view(np.uint64)
        elif own.kind == "list":
            lists[number] = exchange.put(task.url(name), classes.hashed(column(name), number))
        else:
            rows["classes"][:, number] = classes.hashed(column(name), number)["hash"]
    scratch.write_array(task.url("rows"), rows)
    scratch.write_array(task.url("hashes"), hashes)

    shown = table.select(["id", *(["label"] if recipe.label else []), *class_names])
    scratch.write_table(task.url("values"), shown.combine_chunks())

    parcels, aliases, keyed_rows = [], [], []
    for number, key in enumerate(recipe.keys):
        cells = [column(f"key_{number}_{n}") for n in range(len(key))]
        keyed = keys.hashed(cells, key, recipe.key_form, number, block.start)
        parcels += exchange.put(task.url(f"key{number}"), keyed)
        keyed_rows.append(len(run_starts(keyed["position"])))
        for n, alias in enumerate(scan.aliases):
            if alias.key == number:
                part_cells, parts = [cells[i] for i in alias.order], [key[i] for i in alias.order]
                keyed = keys.hashed(part_cells, parts, alias.form, alias.number, block.start)
                aliases += exchange.put(task.url(f"alias{n}"), keyed)

    bucket = tags.bucket_of(hashes, scan.ids.buckets)
    sent = records(HASHED, position=block.positions, hash=hashes, bucket=bucket)
    # Two of a kind prove a repeat, and more could all land in one bucket.
    ordered = np.sort(hashes[:, 0])
    if (ordered[2:] == ordered[:-2]).any():
        sent = sent[rank_within(hashes[:, 0], hashes[:, 1]) < 2]
    files = RowFiles(task.prefix, len(class_names), parcels, aliases, keyed_rows, [], lists, {})
    na_labels = column("is_na").true_count if recipe.label else 0
    spills = scan.ids.send(task.url("ids"), sent)
    return _Scanned(files, spills, int(kept.sum()), loose, na_labels, flag_counts)


def _check_ids(
    task: Task, parcels: Sequence[Parcel]
) -> tuple[list[tuple[int, int]], list[tuple[int, int]]]:
    return tags.settle(exchange.load(parcels, HASHED))


def _repeated_id(
    job: Job, corpus: Corpus, joined: Sequence[Sequence[str]], positions: tuple[int, int]
) -> InputError:
    assert corpus.recipe.id is not None
    view = View([corpus.recipe.id], corpus.recipe.where)
    [value] = frames.spell_row(*example(corpus, joined, view, positions[0]))
    return InputError(
        f"The id {value!r} is in both {', and '.join(map(corpus.place, positions))}. Remove the "
        "repeat, or name a unique column with --id. If an image has several rows, such as one for "
        f"each box, keep them together with --positional-ids --group-by {shlex.quote(job.id)}."
    )
