"""One run, from settings to `_SUCCESS`: the order of the stages, and what each depends on."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager

from distributed import Client, KilledWorker

from kinsplit import forecast
from kinsplit.errors import (
    BrokenPromiseError,
    InputError,
    RetryError,
    SettingsError,
    UnsplittableError,
)
from kinsplit.job import Job
from kinsplit.linking import link
from kinsplit.output import claim as claims
from kinsplit.output import figures, input_notices, notices
from kinsplit.output.claim import Claim
from kinsplit.output.stage import publish
from kinsplit.reading import copies
from kinsplit.reading.corpus import Corpus, describe
from kinsplit.reading.headers import read_headers
from kinsplit.reading.listing import absolute, list_corpus
from kinsplit.report import Report
from kinsplit.runtime import cluster, store
from kinsplit.runtime.cluster import Size
from kinsplit.runtime.tasks import Runner
from kinsplit.runtime.work import Work
from kinsplit.seal import rounds
from kinsplit.tuning import Tuning

log = logging.getLogger("kinsplit")
_DEFAULT_TUNING = Tuning()


def run_job(job: Job, client: Client | None = None, tuning: Tuning = _DEFAULT_TUNING) -> Report:
    started = time.perf_counter()
    with _passing_trouble():
        job = _with_absolute_urls(job)
        listing, strays = list_corpus(job)
        own = claims.new_claim(job.answer_settings(), listing)
        held, finished = claims.inspect(job.output, own)
        if finished and not job.dry_run:
            log.info("plan: %s already holds this job's result", job.output)
            notices.enforce(job, finished)
            return finished
        headers = read_headers(job, (held or own).listing)
        corpus = describe(job, headers, tuning)

        def planned(size: Size) -> Report:
            plan = figures.planned(
                job, corpus, held or own, forecast.plan(job, corpus, size, tuning)
            )
            return plan.model_copy(update={"warnings": input_notices.skipped_files(strays)})

        plan = planned(cluster.expected_size(job, client))
        rows = f"{'about ' * corpus.is_guess}{corpus.rows:,}"
        log.info("plan: %s rows in %s shards", rows, f"{len(corpus.shards):,}")
        if job.dry_run:
            return plan

        claim = claims.stake(job.output, held or own)
        if claim.fingerprint != plan.fingerprint:
            # Another driver of this job claimed the folder just now, and saw other shards.
            return run_job(job, client, tuning)
        work = Work(str(job.work), job.output)
        with (
            _released_on_refusal(job, work),
            ThreadPoolExecutor(1) as background,
            cluster.connect(job, client) as connected,
        ):
            size = cluster.size_of(connected)
            runner = Runner(connected, size.budget(tuning), work.reserve, background)
            runner.seconds["plan"] = time.perf_counter() - started
            if urls := headers.text_urls:
                key = (claim.listing, headers.request)
                contents = runner.run("text", key, copies.copy_all, urls, headers.request)
                corpus = describe(job, headers.copied(contents), tuning)
            report = _run_stages(runner, job, tuning, corpus, claim, planned(size))
        work.clear()
        return report


def _with_absolute_urls(job: Job) -> Job:
    output = store.absolute(job.output)
    work = store.absolute(job.work) if job.work else f"{output}.work"
    if f"{work}/".startswith(f"{output}/"):
        raise SettingsError("--work must be outside --output, which is kept for the result.")
    inputs = {n: tuple(map(absolute, getattr(job, n))) for n in ("metadata", "embeddings", "join")}
    return job.model_copy(update={"output": output, "work": work, **inputs})


@contextmanager
def _passing_trouble() -> Iterator[None]:
    """Turn the failures of storage and cluster into kinsplit's own."""
    try:
        yield
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        raise SettingsError(f"Cannot use a path: {error}. Check it and its permissions.") from error
    except KilledWorker as error:
        raise RetryError(
            "A task killed its workers, probably for lack of memory. Raise --worker-memory and "
            "run the same job again: finished stages are kept."
        ) from error
    except (OSError, CancelledError) as error:
        raise RetryError(
            f"The storage or the cluster failed: {error}. Run the same job again to resume."
        ) from error


@contextmanager
def _released_on_refusal(job: Job, work: Work) -> Iterator[None]:
    try:
        yield
    except (SettingsError, InputError, BrokenPromiseError) as error:
        claims.release(job.output)
        # A remedy that changes sizes, labels or times can use the search again.
        if isinstance(error, UnsplittableError | SettingsError) and job.has_vectors:
            log.info("the search is kept in %s for the next run into this output", work.url)
        else:
            work.clear()
        raise


def _run_stages(
    runner: Runner, job: Job, tuning: Tuning, corpus: Corpus, claim: Claim, plan: Report
) -> Report:
    linked, inputs, about_rows = link(runner, job, tuning, corpus, claim.listing)
    try:
        sealed = rounds.split(runner, job, tuning, linked)
    except UnsplittableError as error:
        # A placeholder key or a wrong clock may be the cause.
        causes = (f"Also: {own.message} {own.remedy}" for own in about_rows)
        raise UnsplittableError("\n".join([str(error), *causes])) from None
    published = runner.run("publish", claim.token, publish, job, corpus, sealed, job.output)

    now, _ = list_corpus(job)
    if changed := claims.changed(claim, now):
        raise InputError(f"{changed[0]} changed during the run. Run again on stable input.")
    sections = figures.results(job, linked.fit, sealed, published)
    report = plan.model_copy(update=sections | {"inputs": plan.inputs.model_copy(update=inputs)})
    places = map(corpus.locate, published.bad_positions)
    bad_rows = [f"{shard.name}, row {row}" for shard, row in places]
    warnings = [
        *plan.warnings,
        *input_notices.late_shards(claims.arrived(claim, now)),
        *about_rows,
        *notices.notices(job, report, sealed.assignment.picks, bad_rows),
    ]
    timings = {name: round(seconds, 2) for name, seconds in runner.seconds.items()}
    report = report.model_copy(update={"warnings": warnings, "timings": timings})
    notices.enforce(job, report)
    return claims.finish(job.output, report, published.files)
