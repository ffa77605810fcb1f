"""One attempt at a claimed job: its command's stages, its report and its commit."""

import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

from distributed import Client

from kinsplit.errors import DeniedError, RetryError
from kinsplit.incremental.previous import Previous, check_continues
from kinsplit.job import Job
from kinsplit.output import claim as claims
from kinsplit.output import commit as commits
from kinsplit.output import input_notices
from kinsplit.output.claim import Claim
from kinsplit.output.commit import Commit
from kinsplit.output.files import PAGE, Staged, stage_file
from kinsplit.planning import Planned
from kinsplit.presenting import page
from kinsplit.reading import copies
from kinsplit.reading.corpus import describe
from kinsplit.reading.listing import list_corpus
from kinsplit.reading.others import describe_others
from kinsplit.report import Findings, Report
from kinsplit.runtime import access, checkup, store, versions
from kinsplit.runtime.calls import Run
from kinsplit.runtime.cluster import Size
from kinsplit.runtime.store import OWN
from kinsplit.runtime.tasks import Runner, Stage, Task


class Command(NamedTuple):
    """What a job does between its claim and its commit."""

    #: The report and the staged files, from the report of a dry run.
    produce: Callable[[Runner, Planned, Report], tuple[Findings, list[Staged]]]
    #: Raises if a finished job's report is not one that this job accepts.
    enforce: Callable[[Job, Any], None] = lambda job, report: None
    #: Raises, before anything is written, if the job must not run where it is.
    check_place: Callable[[Job, Claim, Previous | None], None] = lambda job, claim, previous: None
    #: Each raises if the job must not finish: now and then, and before any file is put in place.
    watch: Callable[[Job, Claim], None] = lambda job, claim: None
    admit: Callable[[Job, Claim, Commit], None] = lambda job, claim, commit: None


def attempt(
    command: Command, planned: Planned, client: Client, size: Size, watch: Callable[[], None]
) -> Findings:
    """`watch` is called now and then, and ends the attempt by raising."""
    job, claim, work = planned.job, planned.claim, planned.work
    budget, background = size.budget(planned.tuning), ThreadPoolExecutor(1)
    versions_url = f"{work.folder(name := f'plan-{claim.fingerprint}')}/{OWN}versions"
    run = Run(access.session().access, versions_url)
    try:
        with access.trouble_named(), checkup.stopped_on_failure(client, run):
            commit, _ = store.together(
                job.output, lambda: commits.find(job.output), lambda: work.reserve(name)
            )
            if commit is None:
                versions.write(versions_url, (own.file for own in claim.listing.shards))
                # Work on shards without a version holds for no other attempt.
                salt = uuid.uuid4().hex if claim.listing.unversioned else ""
                runner = Runner(client, budget, run, work, watch, background, salt)
                runner.done("plan", planned.started)
                report, files = _reported(runner, _with_text_read(runner, planned), size, command)
                commit = commits.propose(job.output, claim, report, files)
            if commit.fingerprint == claim.fingerprint:
                command.admit(job, claim, commit)
            placing = replace(run, versions_url=None)
            stage = Stage("commit", "", client, budget, placing, watch=watch)
            return commits.complete(stage, job.output, claim, commit)
    except DeniedError as error:
        # The plan has shown that the settings work, so the credentials have probably expired.
        raise RetryError(f"{error} Finished work is kept.") from None
    finally:
        background.shutdown(wait=False, cancel_futures=True)


def _with_text_read(runner: Runner, planned: Planned) -> Planned:
    if not (urls := planned.headers.text_urls):
        return planned
    request = planned.headers.request
    contents = runner.run("text", (planned.claim.listing, request), copies.copy_all, urls, request)
    corpus = describe(planned.job, headers := planned.headers.copied(contents), planned.tuning)
    if planned.previous:
        check_continues(planned.job, corpus, planned.claim.listing, planned.previous)
    others = describe_others(planned.job, headers, corpus)
    return replace(planned, headers=headers, corpus=corpus, others=others)


def _reported(
    runner: Runner, planned: Planned, size: Size, command: Command
) -> tuple[Findings, list[Staged]]:
    job, claim, plan = planned.job, planned.claim, planned.report(size)
    report, files = command.produce(runner, planned, plan)
    now, _ = list_corpus(job)
    if changed := claims.changed(claim, now):
        raise versions.changed(changed[0])
    late = input_notices.late_shards(claims.arrived(claim, now))
    timings = {name: round(seconds, 2) for name, seconds in runner.seconds.items()}
    warnings = [*plan.warnings, *late, *report.warnings]
    report = report.model_copy(update={"warnings": warnings, "timings": timings})
    own = Task(f"{OWN}{uuid.uuid4().hex}", runner.budget)
    return report, [*files, stage_file(own, job.output, PAGE, page.render(report).encode())]
