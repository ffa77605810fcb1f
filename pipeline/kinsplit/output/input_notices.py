"""What a user must hear about the input: odd files, keys, joins and clocks."""

import shlex
from collections.abc import Iterator, Sequence

from kinsplit.groups.keys import COMMON_SHARE, Keyed
from kinsplit.job import Job
from kinsplit.names import quoted
from kinsplit.reading import frames, keys, sides
from kinsplit.reading.canonical import DIFFERENCES
from kinsplit.reading.clocks import Doubts
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.folders import Stray
from kinsplit.reading.frames import View
from kinsplit.reading.rows import Read, example
from kinsplit.reading.shards import Block
from kinsplit.reading.sides import Joined
from kinsplit.reading.sql import identifier, plain_identifier
from kinsplit.report import Balance, KnownPairs, Notice
from kinsplit.runtime.tasks import Stage, Task

_EXAMPLES = 3


def late_shards(urls: Sequence[str]) -> list[Notice]:
    return [
        Notice(
            code="late_shards",
            message=f"{len(urls):,} files arrived after this run first began and are not in the "
            f"split, such as {url}.",
            remedy="Run into a new --output to include them.",
        )
        for url in urls[:1]
    ]


def skipped_files(strays: Sequence[Stray]) -> list[Notice]:
    urls = [stray.url for stray in strays]
    return [
        Notice(
            code="skipped_files",
            message=f"{len(urls):,} files among the shards were not read, such as {url}.",
            remedy="If they are shards, name each one, or list them all in an @FILE.",
        )
        for url in urls[:1]
    ]


def about_pairs(pairs: KnownPairs, example: str | None) -> list[Notice]:
    if not pairs.rows:
        message = f"{pairs.table} (--pairs) has no rows."
        return [Notice(code="no_pairs", message=message, remedy="Check that it was written whole.")]
    if example is None:
        return []
    notice = Notice(
        code="unknown_ids",
        message=f"{pairs.unknown_ids:,} ids in {pairs.table} are in no row, such as "
        f"{example[:60]!r}, so {pairs.ties:,} of its {pairs.rows:,} pairs tie rows.",
        remedy="Check their spelling, unless the table is about more than this corpus.",
    )
    return [notice]


def _side_by_side(pairs: Sequence[Sequence[str]]) -> str:
    shown = pairs[:_EXAMPLES]
    return "; ".join(" and ".join(quoted(value[:40]) for value in pair) for pair in shown)


def alike_classes(column: str, balance: Balance) -> Notice:
    tidied = shlex.quote(f"{column}=lower(trim({identifier(column)}))")
    return Notice(
        code="alike_values",
        message=f"{balance.alike_classes:,} values of {column!r} differ from another only in "
        f"{DIFFERENCES}, and are separate classes: {_side_by_side(balance.alike_examples)}.",
        remedy=f"If they mean the same, make them equal, as with --derive {tidied}.",
    )


def about_rows(
    stage: Stage, job: Job, corpus: Corpus, joins: Sequence[Joined], read: Read, keyed: Keyed
) -> list[Notice]:
    """A stage, because the examples are read from the shards again."""
    recipe, files = corpus.recipe, sides.files_by_block(corpus, joins)
    views = [View(parts, recipe.where) for parts in recipe.keys]
    common = [[own for own in keyed.common if own.value.key == key] for key in range(len(views))]
    wanted = [own.value for of_key in common for own in of_key[:_EXAMPLES]]
    wanted += [value for own in keyed.respelled for pair in own.examples for value in pair]
    wanted += [overlap.example for overlap in keyed.overlaps]
    jobs = [(*example(corpus, files, views[key], at), spelling) for key, at, spelling in wanted]
    spelled = dict(zip(wanted, stage.map("spell", _spell_value, jobs), strict=True))

    notices = []
    for key, of_key in zip(job.group_by, common, strict=True):
        if shown := [(spelled[own.value], own.rows / corpus.rows) for own in of_key[:_EXAMPLES]]:
            notices.append(_common(key, len(of_key), shown))
    for number, count, examples in keyed.respelled:
        pairs = [(spelled[a], spelled[b]) for a, b in examples]
        notices.append(_respelled(job.group_by[number], count, pairs))
    for (first, second), count, value in keyed.overlaps:
        notices.append(_pooled(job.group_by[first], job.group_by[second], count, spelled[value]))
    for number, join in enumerate(joins):
        if join.lacking_position is not None:
            row = example(corpus, files, sides.our_view(corpus, number + 1), join.lacking_position)
            lacking = stage.one(f"spell-{number}", _spell_row, *row)
            notices.append(_unmatched(job.join[number], join.lacking_rows, lacking))
    keyed_rows = map(sum, zip(*(own.keyed_rows for own in read.blocks), strict=True))
    notices += [_empty(key) for key, rows in zip(job.group_by, keyed_rows, strict=True) if not rows]
    if read.na_labels:
        notices.append(_na_labels(str(job.label), read.na_labels))
    return [*notices, *_clocks(str(job.time), read.doubts)]


def _spell_value(
    task: Task, block: Block, view: View, joined: Sequence[str], row: int, spelling: int
) -> str:
    return keys.spell_value(block, view, joined, row, spelling)


def _spell_row(task: Task, block: Block, view: View, joined: Sequence[str], row: int) -> str:
    return frames.spell_row(block, view, joined, row)[0]


def _respelled(key: str, count: int, pairs: Sequence[Sequence[str]]) -> Notice:
    return Notice(
        code="respelled_values",
        message=f"{count:,} values of {key!r} differ from another only in {DIFFERENCES}, and "
        f"count as the same: {_side_by_side(pairs)}.",
        remedy="If they are different things, pass --exact-keys.",
    )


def _pooled(first: str, second: str, count: int, example: str) -> Notice:
    listed = shlex.quote(f"both_keys=[{plain_identifier(first)}, {plain_identifier(second)}]")
    return Notice(
        code="pooled_keys",
        message=f"The keys {first!r} and {second!r} share {count:,} values, such as "
        f"{example[:40]!r}. A value ties rows only within one key, so it can train as one and be "
        "held out as the other.",
        remedy=f"If they name the same things, make them one key: --derive {listed} "
        "--group-by both_keys.",
        unmet=True,
    )


def _common(key: str, count: int, examples: Sequence[tuple[str, float]]) -> Notice:
    listed = ", ".join(f"{value[:40]!r} ({share:.1%})" for value, share in examples)
    missing = "VALUE" if "+" in key else shlex.quote(f"{key}={examples[0][0][:200]}")
    values = "One value" if count == 1 else f"Each of {count} values"
    return Notice(
        code="common_value",
        message=f"{values} of {key!r} ties over {COMMON_SHARE:.0%} of the rows: "
        f"{listed}{' and more' * (count > len(examples))}.",
        remedy=f"If one only means that the value is not known, say so: --missing {missing}.",
    )


def _unmatched(table: str, rows: int, example: str) -> Notice:
    return Notice(
        code="unmatched_rows",
        message=f"{rows:,} rows have a value that {table} lacks, such as {example[:40]!r}, so "
        "their columns from it are empty.",
        remedy="Complete the table, unless that is meant.",
    )


def _empty(key: str) -> Notice:
    return Notice(
        code="empty_key",
        message=f"The key {key!r} is empty in every row, so it ties nothing.",
        remedy="Check --group-by.",
        unmet=True,
    )


def _na_labels(column: str, rows: int) -> Notice:
    return Notice(
        code="na_labels",
        message=f"{rows:,} rows have a {column!r} that means no value, such as NA, NULL or a "
        "ClassLabel of -1, and count as unlabelled.",
        remedy="If that is a class, pass --keep-na-labels.",
    )


def _clocks(column: str, doubts: Doubts) -> Iterator[Notice]:
    undated, trust = "count as undated", "If the times are right, pass --trust-times."
    too_many = "are too many to count as undated"
    if doubts.future_rows:
        check = "Check --time-format, or drop them with --where."
        yield Notice(
            code="future_times",
            message=f"{doubts.future_rows:,} rows have a {column!r} in the future, up to "
            f"{doubts.last_day}, and {undated if doubts.drops_future else too_many}.",
            remedy=trust if doubts.drops_future else check,
        )
    if resets := doubts.resets[:_EXAMPLES]:
        listed = ", ".join(f"{rows:,} from {day}" for day, rows in resets)
        missing = " ".join(f"--missing {day}" for day, _ in resets)
        yield Notice(
            code="factory_dates",
            message=f"{doubts.reset_rows:,} rows have a {column!r} where an unset camera clock "
            f"begins, and {undated if doubts.drops_resets else too_many}: {listed}.",
            remedy=trust if doubts.drops_resets else f"If they have no time, pass {missing}.",
        )
