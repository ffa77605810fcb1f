"""The `run` command that gives an audited corpus a split without its leaks."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from kinsplit.assignment.rules import EXCLUDED, SPLITS
from kinsplit.auditing.given import Given, listed_table
from kinsplit.inspections import Audit
from kinsplit.job import Job
from kinsplit.names import folded, matching
from kinsplit.planning import Planned
from kinsplit.reading import sql
from kinsplit.reading.scope import Named
from kinsplit.settings import flag

_HELD_OUT = SPLITS[1:EXCLUDED]


def command(job: Audit, planned: Planned, given: Given, lost_rows: int, can_stay: bool) -> str:
    """It keeps the held-out sets, unless that costs too many rows or cannot mend the times.

    `lost_rows` are those tied to a later set.
    """
    settings = {
        name: own for name, own in job.answer_settings().items() if name in Job.model_fields
    }
    settings |= {"seal": job.seal} if job.is_set("seal") else {}
    rows = sum(given.rows[name] for name in SPLITS[:EXCLUDED])
    is_cheap = lost_rows <= Job.model_fields["max_excluded_share"].default * rows
    joining = _joining(job, planned)
    keeps_sets = can_stay and is_cheap and given.rows["train"] and joining is not None
    for name in _HELD_OUT:
        if keeps_sets and given.rows[name]:
            settings[f"{name}_where"] = _is_in(job, given, [name])
        else:
            settings[f"{name}_size"] = given.rows[name] if given.rows["train"] else None
    if joining is not None and (keeps_sets or given.rows["excluded"]):
        settings |= joining
        if given.rows["excluded"]:
            settings["where"] = [*job.where, _is_in(job, given, SPLITS[:EXCLUDED])]
    words = _words(settings | {"output": f"{job.output}-repaired"})
    return f"kinsplit run {' '.join(map(_quoted, words))}"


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
    table, _ = listed_table(job, planned.headers, corpus)
    theirs = Named("", table).columns
    ids = theirs[[*matching(job.id, theirs), *matching("id", theirs)][0]]
    ours = [name for own in (corpus, *corpus.sides) for name in Named("", own).columns]
    used = {*map(folded, planned.headers.request.missing)} - {folded(ids)}
    if job.positional_ids or used & {*map(folded, theirs)} & {*map(folded, [*ours, *job.derived])}:
        return None
    columns = [*job.join_columns, (job.id, ids)]
    return {"join": [*job.join, job.splits], "join_on": [f"{a}={b}" for a, b in columns]}


def _words(settings: Mapping[str, Any]) -> list[str]:
    words = []
    for name, given in settings.items():
        for value in given if isinstance(given, list) else [given]:
            if value is True:
                words.append(flag(name))
            elif value is not None:
                words += [flag(name), str(value)]
    return words
