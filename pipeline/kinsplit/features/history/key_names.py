"""Keys across a chain. Values are stored under their key's name, so no key may just vanish."""

from kinsplit.config.job import Job
from kinsplit.core.errors import SettingsError
from kinsplit.core.spelling import folded
from kinsplit.features.history.previous import Previous
from kinsplit.stages.components.key_lookup import KeySalts, key_name
from kinsplit.tables.columns.definitions import key_parts
from kinsplit.tables.columns.key_values import Alias, KeyForm


def _parts(key: str) -> list[str]:
    return list(map(folded, key_parts(key)))


def _renamings(job: Job) -> list[tuple[str, str]]:
    return [(old, new) for old, _, new in (text.partition("=") for text in job.renamed_key)]


def check(job: Job, previous: Previous) -> None:
    """Raise `SettingsError` if an earlier split has a key that the job lacks without saying why.

    `--renamed-key` and `--dropped-key` say why. They may stay in the job file for later runs.
    """
    names = {*map(key_name, job.group_by)}
    explained = {*map(key_name, job.dropped_key)}
    explained |= {key_name(old) for old, new in _renamings(job) if key_name(new) in names}
    for split in previous.splits:
        keys = split.report.settings["group_by"]
        added = [key for key in job.group_by if key_name(key) not in map(key_name, keys)]
        if key := next((key for key in keys if key_name(key) not in names | explained), None):
            renaming = f"{key}={added[0] if added else 'NEW'}"
            raise SettingsError(
                f"{split.output} has the key {key!r} and this job lacks it, so values that were in "
                f"train could be held out. Pass --group-by {key!r} again, or --renamed-key "
                f"{renaming!r} if it has a new name, or --dropped-key {key!r} to stop using it."
            )


def former_names(job: Job, previous: Previous | None) -> dict[str, list[str]]:
    """Return, for each renamed key of the chain, the names that it had before.

    The parts of a former name are in the order of the parts that they became.
    """
    former: dict[str, set[str]] = {}
    for split in previous.splits if previous else ():
        for name, others in split.state.former_keys.items():
            former.setdefault(name, set()).update(others)
    for old, new in _renamings(job):
        was = _old_parts(_parts(old), _parts(new))
        for name in [key_name(old), *former.get(key_name(old), ())]:
            then = dict(zip(sorted(_parts(old)), _parts(name), strict=True))
            parts = (then[was[part]] for part in sorted(was))
            former.setdefault(key_name(new), set()).add("+".join(parts))
    return {name: sorted(others - {name}) for name, others in sorted(former.items())}


def _old_parts(old: list[str], new: list[str]) -> dict[str, str]:
    """Map each new part to its old one. Equal names are matched first, then the rest in order."""
    gone = iter([part for part in old if part not in new])
    return {part: part if part in old else next(gone) for part in new}


def aliases(job: Job, previous: Previous, form: KeyForm) -> tuple[KeySalts, list[Alias]]:
    """Return the other ways in which earlier runs have hashed the values of the job's keys.

    This run hashes them in `form`. The `KeySalts` has the job's keys, and then their former names.
    """
    forms = previous.key_forms
    # What was a whole cell then may be an item of a list now.
    forms = sorted({*forms, "exact"}) if "cell" in forms else forms
    former, names, found = former_names(job, previous), list(job.group_by), list[Alias]()
    for key, name in enumerate(map(key_name, job.group_by)):
        parts = _parts(name)
        found += [Alias(key, f, list(range(len(parts))), key) for f in forms if f != form]
        for old in former.get(name, ()):
            # A key's values are hashed in the order of its parts' quoted names.
            was = [then for _, then in sorted(zip(map(repr, parts), _parts(old), strict=True))]
            order = sorted(range(len(was)), key=[*map(repr, was)].__getitem__)
            found += [Alias(key, f, order, len(names)) for f in forms]
            names.append(old)
    return KeySalts(names), found
