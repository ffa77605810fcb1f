"""The `run` command that gives an audited corpus a split without its leaks."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.auditing.given import Given, id_name, listed_table
from kinsplit.auditing.judging import Judged
from kinsplit.inspections import Audit
from kinsplit.job import STEP_SETTINGS, Job
from kinsplit.names import folded
from kinsplit.planning import Planned
from kinsplit.reading import columns, sql
from kinsplit.reading.scope import Named
from kinsplit.report import Report
from kinsplit.settings import flag
from kinsplit.settings import given as given_only

_HELD_OUT = SPLITS[1:EXCLUDED]


class Repair(NamedTuple):
    command: str
    keeps_sets: bool


def repair(
    job: Audit, planned: Planned, given: Given, judged: Judged, origin: Report | None
) -> Repair:
    """`origin` is the report of the kinsplit output that was audited, if one was."""
    own = {name: value for name, value in job.answer_settings().items() if name in Job.model_fields}
    own |= {"seal": job.seal} if job.is_set("seal") else {}
    if origin:
        settings, keeps_sets = _continued(job, own, origin)
    else:
        settings, keeps_sets = _anew(job, own, planned, given, judged)
    words = _words(
        settings | {"output": None if "series" in settings else f"{job.output}-repaired"}
    )
    return Repair(f"kinsplit run {' '.join(map(_quoted, words))}", keeps_sets)


def _continued(job: Audit, own: dict[str, Any], origin: Report) -> tuple[dict[str, Any], bool]:
    """With all that the output was made with. Continuing it retires the rows that leak."""
    once = dict.fromkeys([*STEP_SETTINGS, "series", "forget"])
    old = Job(**given_only(origin.settings | once))
    settings = old.answer_settings() | own
    settings |= (
        {"max_excluded_share": old.max_excluded_share} if old.is_set("max_excluded_share") else {}
    )
    if keeps_sets := bool(old.time) == bool(job.time) and old.giant_groups == "train":
        settings["group_by"] = list(dict.fromkeys([*old.group_by, *job.group_by]))
        if origin.settings.get("series"):
            return settings | {"series": str(job.splits).rsplit("/", 2)[0]}, keeps_sets
        return settings | {"previous": str(job.splits).removesuffix("/manifest")}, keeps_sets
    return settings | {"giant_groups": None}, keeps_sets


def _anew(
    job: Audit, settings: dict[str, Any], planned: Planned, given: Given, judged: Judged
) -> tuple[dict[str, Any], bool]:
    """The sets stay, unless that costs too many rows or cannot mend the times."""
    lost, rows = judged.sums.preceding, [given.rows[name] for name in SPLITS[:EXCLUDED]]
    is_cheap = sum(lost) <= Job.model_fields["max_excluded_share"].default * sum(rows)
    is_cheap &= all(2 * own <= count for own, count in zip(lost, rows, strict=False))
    is_ordered = not any(judged.counts[f"{name} by_time"] for name in _HELD_OUT)
    joining = None if given.has_repeats else _joining(job, planned)
    keeps_sets = bool(is_ordered and is_cheap and given.rows["train"] and joining is not None)
    if joining is not None and (keeps_sets or given.rows["excluded"]):
        settings |= joining
        if given.rows["excluded"]:
            settings["where"] = [*job.where, _is_in(job, given, SPLITS[:EXCLUDED])]
    for name in _HELD_OUT:
        if keeps_sets and given.rows[name]:
            settings[f"{name}_where"] = _is_in(job, given, [name])
        else:
            settings[f"{name}_size"] = given.rows[name] if given.rows["train"] else None
    if (
        keeps_sets
        and job.label
        and any(2 * judged.counts[f"{n} unlabelled"] > given.rows[n] for n in _HELD_OUT)
    ):
        # The set's labels are hidden, and with --label its rows would be excluded.
        settings |= {"label": None, "label_type": None, "keep_na_labels": None}
    if job.time and judged.counts["train undated"]:
        settings["undated"] = "train"
    return settings, keeps_sets


def _quoted(word: str) -> str:
    """For a POSIX shell. SQL's quotes read better inside double ones."""
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


def _is_in(job: Audit, given: Given, splits: Sequence[str]) -> str:
    names = sorted(name for name, code in given.spellings.items() if SPLITS[code] in splits)
    return f"{sql.plain_identifier(job.set_column)} in ({', '.join(map(sql.literal, names))})"


def _joining(job: Audit, planned: Planned) -> dict[str, Any] | None:
    """The settings that make the sets a column, unless the table's names would clash."""
    if not job.splits:
        return {}
    corpus = planned.corpus
    theirs = Named("", listed_table(job, planned.headers, corpus)[0]).columns
    ids, stored = id_name(job, theirs), {*map(folded, Named("", corpus).columns)}
    ours = stored.union(*(map(folded, Named("", own).columns) for own in corpus.sides))
    clashing = (ours | {*map(folded, job.derived)}) & {*map(folded, theirs)} - {folded(ids)}
    # Only a name that stands alone can be qualified.
    bare = job.model_copy(update={"label": None, "time": None, "group_by": (), "stratify_by": ()})
    fixed = {*map(folded, columns.mentioned(bare.model_copy(update={"missing": ()})))}
    fixed |= {folded(own.partition("=")[0]) for own in (*job.missing, *job.derive)}
    if job.positional_ids or clashing & fixed or clashing - stored:
        return None

    def qualified(key: str) -> str:
        return "+".join(f"metadata.{n}" if folded(n) in clashing else n for n in key.split("+"))

    settings: dict[str, Any] = {
        name: [*map(qualified, getattr(job, name))] for name in ("group_by", "stratify_by")
    }
    settings |= {name: qualified(own) for name in ("label", "time") if (own := getattr(job, name))}
    on = [f"{a}={b}" for a, b in [*job.join_columns, (job.id, ids)]]
    return settings | {"join": [*job.join, job.splits], "join_on": on}


def _words(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for name, given in settings.items():
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag(name))
            elif value is not None:
                words += [flag(name), str(value)]
    return words
