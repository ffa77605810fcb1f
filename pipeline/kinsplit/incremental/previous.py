"""Opening the output that a job continues, and refusing a job that cannot continue it."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from kinsplit.assignment.stage import Continued
from kinsplit.errors import DeniedError, InputError, SettingsError
from kinsplit.incremental.ledger import IN_VAULT, METHOD, STATE, Kept, State
from kinsplit.job import Job
from kinsplit.output import claim, vault
from kinsplit.output.files import LATEST, REPORT, SUCCESS, Success, Written
from kinsplit.output.verify import read_split
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.keys import KeyForm
from kinsplit.reading.listing import Listed, Listing
from kinsplit.reading.times import moment
from kinsplit.report import Report
from kinsplit.runtime import store

_SETS = ("test", "validation")
_START_ANEW = "or start a new split"


class Previous(NamedTuple):
    output: str
    report: Report
    state: State
    files: list[Written]
    #: Those of `--also-previous`. They say what has trained, and decide nothing else.
    merged: Sequence["Previous"] = ()
    #: The vault's copy of the hidden rows' entries. Without it, those rows are screened again.
    private: Sequence[Kept] = ()

    @property
    def splits(self) -> list["Previous"]:
        return [self, *self.merged]

    @property
    def key_forms(self) -> list[KeyForm]:
        return sorted({form for split in self.splits for form in split.state.key_forms})

    def in_all(self, folder: str) -> list[Kept]:
        return [file for split in self.splits for file in split.under(folder)]

    def under(self, folder: str) -> list[Kept]:
        """In the order of their numbers."""
        own = [file for file in self.files if file.path.startswith(folder)]
        return [Kept(self.output, f) for f in sorted(own, key=lambda f: (len(f.path), f.path))]

    def proves(self, job: Job) -> bool:
        """Whether its search and its seal still hold for the rows that have not changed."""
        own = self.state.proof
        terms = own and (own.method, own.threshold, own.search_recall)
        return terms == (METHOD, job.threshold, job.search_recall)

    def clears(self, job: Job) -> bool:
        """Whether the rows that it found clear pair with nothing that has trained so far."""
        proof = self.state.proof
        return bool(proof and not self.merged and proof.threshold <= (job.threshold or 0))

    def keeps_folds(self, job: Job) -> bool:
        return job.keeps_sets and job.folds == self.state.folds


def read_previous(job: Job) -> Previous:
    first, *others = map(_read, job.earlier_outputs)
    return first._replace(merged=others, private=_in_vault(job, first))


def _in_vault(job: Job, split: Previous) -> list[Kept]:
    for url in filter(None, [job.vault, job.vault and split.report.settings["vault"]]):
        folder = vault.folder(url, split.report.fingerprint)
        with suppress(DeniedError):
            if success := claim.read(Success, f"{folder}/{SUCCESS}"):
                return [Kept(folder, f) for f in success.files if f.path.startswith(IN_VAULT)]
    return []


def _read(output: str) -> Previous:
    try:
        files = read_split(output).files
    except InputError as error:
        if store.stat(f"{output}/{LATEST}"):
            raise SettingsError(f"--previous {output} is a series. Pass it as --series.") from None
        raise InputError(
            f"--previous: {error} Name a finished output, or leave it out for a first split."
        ) from None
    named = {file.path: Kept(output, file) for file in files}
    if STATE not in named:
        raise InputError(f"--previous {output} lists no {STATE}, so it cannot be continued.")
    report = Report.model_validate_json(named[REPORT].read())
    return Previous(output, report, State.model_validate_json(named[STATE].read()), files)


def continued(job: Job, previous: Previous | None) -> Continued:
    sets = previous.state.sets if previous else {}
    return Continued(
        cutoffs={name: own.cutoff for name, own in sets.items() if own.cutoff is not None},
        rows={
            name: (own.rows, own.enough_rows)
            for name, own in sets.items()
            if job.keeps_sets and own.size and own.size == getattr(job, f"{name}_size")
        },
        fold_cutoffs=previous.state.fold_cutoffs if previous and previous.keeps_folds(job) else (),
    )


def id_shards(job: Job, listing: Listing, previous: Previous | None) -> dict[str, list[Listed]]:
    """The shards that positional ids have ever stood for."""
    if not job.positional_ids:
        return {}
    now = {"--metadata": listing.metadata, "--embeddings": listing.embeddings}
    ever = [*(split.state.shards for split in (previous.splits if previous else ())), now]
    return {
        flag: list({own.name: own for shards in ever for own in shards.get(flag, ())}.values())
        for flag in now
    }


def check_continues(job: Job, corpus: Corpus, listing: Listing, previous: Previous) -> None:
    for split in previous.splits:
        _check_rows(job, corpus, listing, split)
    state, was = previous.state, previous.output
    if state.is_timed != bool(job.time):
        how = "with" if state.is_timed else "without"
        raise SettingsError(f"{was} was made {how} --time. Do the same, {_START_ANEW}.")
    for split in previous.splits:
        if split.report.settings["vault"] and not job.vault and "test" in job.held_out_sets:
            raise SettingsError(
                f"{split.output} hides its test labels, and this run would show them. Pass --vault."
            )
    for name in _SETS:
        _check_set(job, name, state, was)


def _check_rows(job: Job, corpus: Corpus, listing: Listing, split: Previous) -> None:
    """Raises unless the split's rows can be recognised in this corpus."""
    state, was = split.state, split.output
    if state.id != (None if job.positional_ids else job.id):
        theirs = f"--id {state.id}" if state.id else "--positional-ids"
        raise SettingsError(
            f"{was} was made with {theirs}, and rows are matched by id. Pass the same"
            f"{', with --derive if the column has a new name' * bool(state.id)}."
        )
    if state.dimensions not in (0, corpus.width) and not (corpus.is_guess and corpus.width):
        now = f"{corpus.width:,}" if corpus.width else "none"
        raise InputError(
            f"{was} has vectors of {state.dimensions:,} dimensions, and this corpus has {now}. "
            f"Use the same embeddings, {_START_ANEW}."
        )
    for flag, listed in (("--metadata", listing.metadata), ("--embeddings", listing.embeddings)):
        _check_unchanged(listed, state.shards.get(flag, []), was)


def _check_set(job: Job, name: str, state: State, was: str) -> None:
    held, is_asked = state.sets.get(name), name in job.held_out_sets
    if job.keeps_sets and held and not is_asked:
        cause = "--folds" if job.folds and name == "validation" else f"--{name}-size 0"
        raise SettingsError(
            f"{was} has a {name} set, whose rows cannot move. Leave out {cause}, {_START_ANEW}."
        )
    if job.keeps_sets and state.folds and name == "validation" and is_asked:
        raise SettingsError(
            f"{was} has folds, and their rows have trained. Pass --folds {state.folds}, or "
            "--validation-size 0."
        )
    if held and held.is_fixed != (name in job.fixed_sets):
        how = "with" if held.is_fixed else "without"
        raise SettingsError(f"{was} was made {how} --{name}-where. Do the same, {_START_ANEW}.")
    if job.keeps_sets and job.time and is_asked and not held:
        raise SettingsError(f"{was} has no {name} window. Pass --{name}-size 0 or --roll-forward.")
    given: datetime | None = getattr(job, f"{name}_from")
    if given and held and held.cutoff is not None:
        cutoff = moment(held.cutoff)
        if given < cutoff or (given > cutoff and job.keeps_sets):
            remedy = "Cutoffs never go back" if given < cutoff else "Pass --roll-forward to move it"
            raise SettingsError(
                f"{was} has its {name} cutoff at {cutoff.isoformat()}, and --{name}-from is "
                f"{given.isoformat()}. {remedy}. Leave out --{name}-from to keep it."
            )


def _check_unchanged(listed: list[Listed], earlier: list[Listed], was: str) -> None:
    by_name, by_url = {o.name: o.file for o in earlier}, {o.file.url: o.name for o in earlier}
    names = {own.name for own in listed}
    gone = {own.file[1:]: own.name for own in earlier if own.name not in names}
    for name, file in listed:
        old_name = by_url.get(file.url, name if name in by_name else gone.get(file[1:], name))
        if old_name != name:
            raise InputError(
                f"{file.url} is now named {name!r}, and was {old_name!r} in {was}. With "
                "--positional-ids that changes its ids. Name the same folder and file as before."
            )
        if name in by_name and not file.version:
            raise InputError(
                f"The store of {file.url} gives no version, so it may have changed since {was}. "
                f"With --positional-ids its rows cannot be recognised. Use --id, {_START_ANEW}."
            )
        if (old := by_name.get(name, file))[1:] != file[1:]:
            what = "size" if old.size != file.size else "version (ETag or modification time)"
            raise InputError(
                f"{file.url} has another {what} than in {was}. With --positional-ids its rows can "
                f"no longer be recognised. Restore it and add rows in new shards, {_START_ANEW}."
            )
