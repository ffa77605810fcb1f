"""One job, from settings to `_SUCCESS`, whatever fails meanwhile and whoever else runs it."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from distributed import Client, KilledWorker

from kinsplit.attempts import Command, attempt
from kinsplit.errors import (
    BrokenPromiseError,
    DeniedError,
    InputError,
    KinsplitError,
    LostFileError,
    RetryError,
    SettingsError,
    UnsplittableError,
)
from kinsplit.events import tell
from kinsplit.incremental import key_names
from kinsplit.incremental.previous import check_continues, read_previous
from kinsplit.job import Job
from kinsplit.outcome import Outcome
from kinsplit.output import claim as claims
from kinsplit.output import commit as commits
from kinsplit.output.claim import Claim
from kinsplit.output.files import PENDING, SUCCESS
from kinsplit.planning import Planned, default_work, with_absolute_urls
from kinsplit.reading.corpus import describe
from kinsplit.reading.folders import Stray, refuse_lost_shards
from kinsplit.reading.headers import read_headers
from kinsplit.reading.listing import Listing, list_corpus
from kinsplit.reading.others import describe_others
from kinsplit.report import Findings
from kinsplit.runtime import access, cluster, store
from kinsplit.runtime.access import Session
from kinsplit.runtime.checkup import Presence
from kinsplit.runtime.cluster import Size
from kinsplit.runtime.work import Work
from kinsplit.tuning import Tuning

#: Once the store itself has failed, it gets no longer than this to answer.
_LAST_LOOK_S = 5


class _FinishedError(KinsplitError):
    """Another driver has written `_SUCCESS`."""


def perform(
    command: Command,
    job: Job,
    client: Client | None,
    tuning: Tuning,
    outcome: Outcome | None,
    listed: tuple[Listing, list[Stray]] | None = None,
) -> Findings:
    """`outcome` gets the output and the fingerprint once known. `listed` saves a listing."""
    started, outcome = time.perf_counter(), outcome or Outcome()
    with access.using(Session(access.of(job))), ExitStack() as stack:
        job = with_absolute_urls(job)
        for folder in _own_folders(job):
            stack.callback(store.remove_if_empty, folder)
        outcome.output, work = job.output, Work(str(job.work), job.output)
        listing, strays = listed or list_corpus(job)
        own = claims.new_claim(job, claims.with_deleted_previous(job, listing))
        outcome.fingerprint = own.fingerprint
        held, report = claims.inspect(job.output, own)
        if report or (held and listing.unversioned and commits.find(job.output)):
            claims.check_known_to_be_same(job.output, listing)
        if report and not job.dry_run:
            tell("already_done", f"plan: {job.output} already holds this job's result")
        else:
            refuse_lost_shards(strays)
            claim = held or own
            outcome.fingerprint = claim.fingerprint
            headers = read_headers(job, claim.listing)
            corpus = describe(job, headers, tuning)
            others, previous = describe_others(job, headers, corpus), None
            if job.previous:
                previous = read_previous(job)
                key_names.check(job, previous)
                check_continues(job, corpus, claim.listing, previous)
            command.check_place(job, claim, previous)
            planned = Planned(
                job, tuning, work, claim, headers, corpus, others, previous, strays, started
            )
            plan = planned.report(cluster.expected_size(job, client))
            rows, shards = corpus.rows, len(corpus.shards)
            message = f"plan: {'about ' * corpus.is_guess}{rows:,} rows in {shards:,} shards"
            tell("plan", message, rows=rows, shards=shards, fingerprint=claim.fingerprint)
            if job.dry_run:
                return plan
            if (report := _finish(command, planned, client)) is None:
                # Another driver of this job claimed the folder just now, and saw other shards.
                return perform(command, job, client, tuning, outcome)
        with _only_warned("the result is whole, but some scratch is left"):
            commits.tidy(job.output)
            if not (job.keep_work or report.settings.get("keep_work")):
                work.clear()
        command.enforce(job, report)
        return report


def _own_folders(job: Job) -> list[str]:
    """The folders to remove if the run leaves them empty, the outermost first."""
    local = [url for url in (job.output, job.vault, job.work) if url and not access.protocol(url)]
    usual = default_work(job.output, job.vault)
    new = [url for url in local if url == usual or not store.exists(url)]
    return [*new, f"{job.output}/{PENDING}"]


def _finish(command: Command, planned: Planned, client: Client | None) -> Findings | None:
    """The job's report, whichever driver finishes it."""
    job, claim = planned.job, None
    try:
        with cluster.connect(job, client) as connected, _cluster_trouble_named(connected):
            presence = Presence(connected, job.patience.total_seconds())
            size = planned.check_cluster(presence)
            claim = claims.stake(job.output, planned.claim)
            if claim.fingerprint != planned.claim.fingerprint:
                return None
            return _attempts(command, replace(planned, claim=claim), presence, size)
    except Exception as error:
        own = access.session().access
        if type(error) is RetryError:
            own = replace(own, patience_s=min(own.patience_s, _LAST_LOOK_S))
        with _only_warned("the output could not be looked at again"), access.using(Session(own)):
            # Any failure may come of another driver's removing the scratch after its success.
            if report := claims.result(job.output, planned.claim):
                tell("already_done", f"publish: another driver has finished {job.output}")
                return report
            if isinstance(error, SettingsError | InputError | BrokenPromiseError):
                _release(job, planned.work, claim, error)
        if isinstance(error, _FinishedError):
            raise RetryError(
                f"Cannot read the result in {job.output}. Run the job again."
            ) from None
        raise


def _attempts(command: Command, planned: Planned, presence: Presence, size: Size) -> Findings:
    def check_unfinished() -> None:
        if store.stat(f"{planned.job.output}/{SUCCESS}"):
            raise _FinishedError

    def watch() -> None:
        check_unfinished()
        command.watch(planned.job, planned.claim)
        presence.check()

    try:
        return attempt(command, planned, presence.client, size, watch)
    except LostFileError as error:
        check_unfinished()
        tell("restart", f"storage: {error} The stages run again.", logging.WARNING)
    planned.work.forget()
    return attempt(command, planned, presence.client, size, watch)


def _release(job: Job, work: Work, claim: Claim | None, error: KinsplitError) -> None:
    """Free the output for the remedy, and keep what the remedy can use."""
    if not commits.release(job.output, claim):
        return
    if isinstance(error, BrokenPromiseError):
        work.forget()
    is_useful = isinstance(error, UnsplittableError | SettingsError) and work.has("search")
    if is_useful or job.keep_work:
        tell("work_kept", f"work: {work.url} is kept for the next run", work=work.url)
    else:
        work.clear()


@contextmanager
def _only_warned(what: str) -> Iterator[None]:
    try:
        with access.trouble_named():
            yield
    except (RetryError, DeniedError) as error:
        tell("storage", f"storage: {what}. {error}", logging.WARNING)


@contextmanager
def _cluster_trouble_named(client: Client) -> Iterator[None]:
    try:
        with access.trouble_named():
            yield
    except KilledWorker as error:
        raise RetryError(
            "The workers that ran one task died, one after another. If they were not preempted, "
            "raise --worker-memory. Run the same job again: finished tasks are kept."
        ) from error
    except Exception as error:
        if isinstance(error, CancelledError) or client.status != "running":
            raise RetryError(
                "The scheduler went away, or dropped the tasks. Run the same job again to resume."
            ) from error
        raise
