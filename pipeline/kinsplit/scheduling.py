"""A run of a series: finding the split that it continues, and taking the next place in the log."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count
from typing import Any, cast

from distributed import Client

from kinsplit import splitting
from kinsplit.answers import Run
from kinsplit.driver import perform
from kinsplit.errors import (
    DeniedError,
    InputError,
    LostFileError,
    OutputTakenError,
    RetryError,
    SettingsError,
)
from kinsplit.events import tell
from kinsplit.incremental import key_names
from kinsplit.incremental.previous import read_previous
from kinsplit.job import STEP_SETTINGS, Job
from kinsplit.outcome import Outcome
from kinsplit.output import claim as claims
from kinsplit.output import commit as commits
from kinsplit.output.claim import Claim
from kinsplit.output.commit import Commit
from kinsplit.output.files import CLAIM, LATEST, SERIES_LOG, SUCCESS
from kinsplit.planning import with_absolute_urls
from kinsplit.reading.folders import Stray, refuse_lost_shards
from kinsplit.reading.listing import Listing, list_corpus
from kinsplit.report import FORMAT_VERSION, Report
from kinsplit.runtime import access, store
from kinsplit.runtime.access import Session
from kinsplit.runtime.inline import Inline
from kinsplit.runtime.work import Work
from kinsplit.series import adoption, log, siblings
from kinsplit.series.adoption import Adopted
from kinsplit.tuning import Tuning

_DEFAULT_TUNING = Tuning()
#: How often a run starts again after others, before it leaves that to its caller.
_MAX_TURNS = 5


class _OvertakenError(RetryError):
    """Another run has continued the split that this one continues."""


def run_job(
    job: Job,
    client: Client | None = None,
    tuning: Tuning = _DEFAULT_TUNING,
    outcome: Outcome | None = None,
) -> Report:
    """Any job of `run`. In a series, it starts again on the new latest split if it is overtaken."""
    if not job.series:
        return cast("Report", perform(splitting.RUN, job, client, tuning, outcome))
    outcome = outcome or Outcome()
    with access.using(Session(access.of(job))):
        job = _in_root(job)
        for _ in range(_MAX_TURNS):
            with suppress(_OvertakenError):
                report = _Turn.next(job).take(client, tuning, outcome)
                outcome.latest = None if job.dry_run else log.announce(str(job.series))
                return report
            tell("overtaken", "series: another run has finished first, so this one starts again")
    raise RetryError(f"Other runs of {job.series} keep finishing first. Run the job again.")


def _in_root(job: Job) -> Job:
    """With absolute URLs for the series and for an output that is named."""
    root, output = store.absolute(str(job.series)), job.output and store.absolute(job.output)
    access.check_options_apply([root, output])
    folder, _, name = output.rpartition("/")
    if output and (folder != root or name == LATEST or not siblings.candidates([name])):
        raise SettingsError(
            f"--output must be a folder directly in --series, such as {root}/2026-03-01, whose "
            "name does not end in .work or .ledger. Or leave it out, to have it numbered."
        )
    if store.stat(root) or store.stat(f"{root}/{CLAIM}"):
        raise SettingsError(
            f"--series {root} is one split or a file. Name the folder that holds the splits."
        )
    parent = root.rpartition("/")[0]
    with suppress(DeniedError, PermissionError):
        if not parent.endswith(":/") and log.announced(parent):
            raise SettingsError(f"--series {root} lies in the series {parent}. Name that one.")
    return job.model_copy(update={"series": root, "output": output})


def _following(job: Job, output: str, previous: str | None, merged: Sequence[str]) -> Job:
    """A first run has no use for the settings of a step, which a job file may have all the same."""
    step: dict[str, Any] = {name: Job.model_fields[name].default for name in STEP_SETTINGS}
    if previous:
        step = {"previous": previous, "also_previous": tuple(merged)}
    return with_absolute_urls(job.model_copy(update=step | {"output": output}))


@dataclass(frozen=True)
class _Turn:
    """A job, and the series as it found it."""

    given: Job
    root: str
    #: That of the entry which the job would add.
    number: int
    #: The split to continue.
    head: Run | None
    #: While there is no log, the splits that the first entry takes in.
    adopted: Adopted

    @staticmethod
    def next(job: Job) -> "_Turn":
        root = str(job.series)
        if not (numbers := log.numbers(root)):
            if store.stat(f"{root}/{LATEST}") and not log.announced(root):
                raise OutputTakenError(f"{root}/{LATEST} was not written by kinsplit. Move it.")
            adopted = adoption.find(root)
            if names := [run.name for run in adopted.runs]:
                shown = ", ".join(names if len(names) < 6 else [names[0], "...", names[-1]])
                message = f"series: taking in the splits in {root}, which must be of this corpus"
                tell("adopted", f"{message}: {shown}", outputs=names)
            else:
                tell("new_series", f"series: {root} has no split yet, so this run draws afresh")
            return _Turn(job, root, 1, adopted.runs[-1] if adopted.runs else None, adopted)
        head = log.read(root, numbers[-1]).runs[-1]
        if not log.is_finished(root, head):
            _finish_for_other(job, head, log.entry_url(root, numbers[-1]))
        if not job.dry_run:
            log.announce(root)
        return _Turn(job, root, numbers[-1] + 1, head, Adopted([], []))

    def take(self, client: Client | None, tuning: Tuning, outcome: Outcome) -> Report:
        """Raises `_OvertakenError` once it has taken back what it wrote."""
        if self.given.output and store.stat(f"{self.given.output}/{SUCCESS}"):
            return self._repeat(client, tuning, outcome)
        # The number depends on the shards, and they and the claim on no folder of the series.
        job = self._continuing(self.given.output or f"{self.root}/{SERIES_LOG}")
        listed = list_corpus(job)
        claim = claims.new_claim(job, listed[0])
        if report := self._unchanged(job, claim, *listed):
            outcome.output = report.output
            return report
        if not self.given.output:
            job = self._continuing(self._numbered_output(claim))
        elif not job.dry_run:
            self._discard_if_outdated(job, claim)
        command = splitting.RUN._replace(watch=self._check_turn, admit=self._admit)
        try:
            return cast("Report", perform(command, job, client, tuning, outcome, listed))
        except _OvertakenError:
            self._discard(job, claim.settings)
            raise
        except OutputTakenError:
            # Another run has taken the number, or a retry of this one has seen a later split.
            held = claims.read(Claim, f"{job.output}/{CLAIM}")
            is_race = held and held.fingerprint != claim.fingerprint and not self.given.output
            if is_race or self._successor():
                raise _OvertakenError from None
            raise

    def _continuing(self, output: str) -> Job:
        previous = f"{self.root}/{self.head.name}" if self.head else None
        merged = [f"{self.root}/{name}" for name in self.adopted.branches]
        return _following(self.given, output, previous, merged)

    def _repeat(self, client: Client | None, tuning: Tuning, outcome: Outcome) -> Report:
        """For an output that is finished: its report, if it is this job's and in the chain."""
        output, runs = self.given.output, self.adopted.runs or log.runs(self.root)
        held = claims.read(Claim, f"{output}/{CLAIM}")
        is_member = held and (output, held.fingerprint) in (
            (f"{self.root}/{run.name}", run.fingerprint) for run in runs
        )
        if not held or not is_member or self.adopted.branches:
            raise OutputTakenError(
                f"{output} holds a split that is not in the chain. Choose another --output."
            )
        earlier = (held.settings.get("previous"), held.settings.get("also_previous", ()))
        job = _following(self.given, output, *earlier)
        report = perform(splitting.RUN, job, client, tuning, outcome)
        self._begin_log()
        return cast("Report", report)

    def _unchanged(
        self, job: Job, claim: Claim, listing: Listing, strays: list[Stray]
    ) -> Report | None:
        """The latest report, if this job has made it from these shards."""
        if not job.previous or job.also_previous or job.dry_run or listing.unversioned:
            return None
        last = claims.read(Claim, f"{job.previous}/{CLAIM}")
        if not last or last.format_version != FORMAT_VERSION:
            return None
        is_same = siblings.lasting_settings(last) == siblings.lasting_settings(claim)
        is_same &= siblings.shards(last) == siblings.shards(claim)
        # A step that the last run took needs no repeating, and a first run has drawn afresh.
        is_same &= not job.forget or listing.of("--forget") == last.listing.of("--forget")
        is_drawn = "roll_forward" in last.settings or "previous" not in last.settings
        if not is_same or (job.roll_forward and not is_drawn):
            return None
        refuse_lost_shards(strays)
        previous = read_previous(job)
        if key_names.former_names(job, previous) != previous.state.former_keys:
            return None
        report = previous.report
        splitting.RUN.enforce(job, report)
        self._begin_log()
        tell("unchanged", f"series: nothing changed since {job.previous}", output=job.previous)
        return report.model_copy(update={"output": job.previous, "unchanged": True})

    def _begin_log(self) -> None:
        """With the adopted splits alone, which form one chain."""
        if self.adopted.runs and not self.given.dry_run:
            log.append(self.root, 1, self.adopted.runs)

    def _numbered_output(self, claim: Claim) -> str:
        """The first folder after the latest that is free, or holds this very job unfinished."""
        is_numbered = self.head and re.fullmatch(r"0\d{5}", self.head.name)
        first = max(self.number, int(self.head.name) + 1 if self.head and is_numbered else 0)
        taken = {*store.folders_in(self.root)}
        for name in (f"{number:06}" for number in count(first)):
            output = f"{self.root}/{name}"
            held = claims.read(Claim, f"{output}/{CLAIM}") if name in taken else None
            if held and held.fingerprint == claim.fingerprint:
                if not store.stat(f"{output}/{SUCCESS}"):
                    break
            elif not store.files_under(output):
                break
        return output

    def _successor(self) -> Run | None:
        """The run that has this turn's place in the log, if one has."""
        is_taken = store.stat(log.entry_url(self.root, self.number))
        return log.read(self.root, self.number).runs[-1] if is_taken else None

    def _check_turn(self, job: Job, claim: Claim) -> None:
        if (run := self._successor()) and not _is_run_of(run, job, claim):
            raise _OvertakenError

    def _admit(self, job: Job, claim: Claim, commit: Commit) -> None:
        name, report = job.output.rpartition("/")[2], Report.model_validate_json(commit.report)
        runs = [*self.adopted.runs, log.as_run(name, report, datetime.now(UTC))]
        if not _is_run_of(log.append(self.root, self.number, runs), job, claim):
            raise _OvertakenError

    def _discard_if_outdated(self, job: Job, claim: Claim) -> None:
        """Free the output of an attempt at this job that continued an earlier split."""
        held = claims.read(Claim, f"{job.output}/{CLAIM}")
        if not held or held.settings.get("previous") == job.previous:
            return
        # Its split could be a later one than this turn has seen.
        if self._successor():
            raise _OvertakenError
        if siblings.lasting_settings(held) == siblings.lasting_settings(claim):
            self._discard(job, held.settings)

    def _discard(self, job: Job, settings: dict[str, Any]) -> None:
        """Remove a run of these settings that can no longer join the chain."""
        if commits.withdraw(job.output, settings) and not job.keep_work:
            Work(str(job.work), job.output).clear()
            store.remove_if_empty(f"{job.output}.work")


def _is_run_of(run: Run, job: Job, claim: Claim) -> bool:
    return (run.name, run.fingerprint) == (job.output.rpartition("/")[2], claim.fingerprint)


def _finish_for_other(job: Job, head: Run, entry_url: str) -> None:
    """Put the files of the log's last run in place. Its own driver may be doing so, or be dead."""
    output = f"{job.series}/{head.name}"
    claim, commit = claims.read(Claim, f"{output}/{CLAIM}"), commits.find(output)
    if claim and commit and commit.fingerprint == head.fingerprint:
        if job.dry_run:
            raise RetryError(f"{output} is not in place yet. Try again, or leave out --dry-run.")
        with suppress(LostFileError):
            report = commits.complete(Inline("commit", ""), output, claim, commit)
            commits.tidy(output)
            if not report.settings["keep_work"]:
                Work(report.settings["work"], output).clear()
    if not log.is_finished(str(job.series), head):
        raise InputError(
            f"{output} is the latest split of the series, and is missing, damaged or replaced by "
            f"another. Restore it. Or, if nothing has trained on it, delete {entry_url} to "
            "continue the one before, and repeat any --forget or --renamed-key that it had."
        )
