"""Keys across a chain. Values are remembered under a key's name, so no key may vanish unsaid."""

from kinsplit.errors import SettingsError
from kinsplit.groups.lookup import Naming, key_name
from kinsplit.incremental.previous import Previous
from kinsplit.job import Job


def _renamings(job: Job) -> list[tuple[str, str]]:
    given = (text.partition("=") for text in job.renamed_key)
    return [(key_name(old), key_name(new)) for old, _, new in given]


def check(job: Job, previous: Previous) -> None:
    """A renaming or a drop that an earlier run has made may stay in the job file."""
    names = {*map(key_name, job.group_by)}
    explained = {*map(key_name, job.dropped_key)}
    explained |= {old for old, new in _renamings(job) if new in names}
    for split in previous.splits:
        keys = split.report.settings["group_by"]
        added = [key for key in job.group_by if key_name(key) not in map(key_name, keys)]
        for key in (key for key in keys if key_name(key) not in names | explained):
            renaming = f"{key}={added[0] if added else 'NEW'}"
            raise SettingsError(
                f"{split.output} has the key {key!r} and this job lacks it, so its values that "
                f"have trained could be held out. Pass --group-by {key!r} again, or --renamed-key "
                f"{renaming!r} if it has a new name, or --dropped-key "
                f"{key!r} to tie no more rows by it."
            )


def former_names(job: Job, previous: Previous | None) -> dict[str, list[str]]:
    """For each key of the chain that was renamed, the other names that its values have had."""
    former: dict[str, set[str]] = {}
    for split in previous.splits if previous else ():
        for name, others in split.state.former_keys.items():
            former.setdefault(name, set()).update(others)
    for old, new in _renamings(job):
        former.setdefault(new, set()).update([old], former.get(old, ()))
    return {name: sorted(others - {name}) for name, others in sorted(former.items())}


def naming(job: Job, previous: Previous) -> Naming:
    former, keys = former_names(job, previous), enumerate(map(key_name, job.group_by))
    return Naming(job.group_by, [(n, old) for n, name in keys for old in former.get(name, ())])
