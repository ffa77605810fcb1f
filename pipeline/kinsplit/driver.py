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
from kinsplit.groups.keys import link_keys
from kinsplit.groups.members import Source
from kinsplit.job import Job
from kinsplit.output import claim as claims
from kinsplit.output import figures, notices
from kinsplit.output.claim import Claim
from kinsplit.output.stage import publish
from kinsplit.reading import vectors
from kinsplit.reading.corpus import Corpus, read_corpus
from kinsplit.reading.listing import Listing, list_corpus
from kinsplit.reading.rows import read_rows
from kinsplit.report import Report
from kinsplit.runtime import cluster, store
from kinsplit.runtime.exchange import Parcel
from kinsplit.runtime.tasks import Runner, digest
from kinsplit.runtime.work import Work
from kinsplit.seal import rounds
from kinsplit.seal.rounds import Linked
from kinsplit.seal.stage import Coded
from kinsplit.search.fit import fit
from kinsplit.search.stage import search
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
        corpus = read_corpus(job, (held or own).listing, tuning)
        costs = forecast.plan(job, corpus, cluster.expected_size(job, client), tuning)
        plan = figures.planned(job, corpus, held or own, costs)
        plan = plan.model_copy(update={"warnings": notices.skipped_files(strays)})
        log.info("plan: %s rows in %s shards", f"{corpus.rows:,}", f"{len(corpus.shards):,}")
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
            plan = plan.model_copy(update={"plan": forecast.plan(job, corpus, size, tuning)})
            runner = Runner(connected, size.budget(tuning), work.reserve, background)
            runner.seconds["plan"] = time.perf_counter() - started
            report = _run_stages(runner, job, tuning, corpus, claim, plan)
        work.clear()
        return report


def _with_absolute_urls(job: Job) -> Job:
    output = store.absolute(job.output)
    work = store.absolute(job.work) if job.work else f"{output}.work"
    if f"{work}/".startswith(f"{output}/"):
        raise SettingsError("--work must be outside --output, which is kept for the result.")
    inputs = {n: tuple(map(store.absolute, getattr(job, n))) for n in ("metadata", "embeddings")}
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


def _link(runner: Runner, job: Job, tuning: Tuning, corpus: Corpus, listing: Listing) -> Linked:
    """Read the rows, and find the links of their keys and of their vectors."""
    ids = digest(listing, tuning, job.id, job.positional_ids)
    key = digest(ids, job.label, job.class_columns, job.time, job.group_by)
    files = runner.run("rows", key, read_rows, job, corpus)
    links = runner.run("keys", key, link_keys, files) if job.group_by else []
    fitted, coded = None, []
    bad_rows: list[list[Parcel]] = [[] for _ in files]
    if job.threshold is not None:
        embedded = digest(ids, job.embedding_column)
        matrices = [shard.matrix for shard in corpus.shards if shard.matrix]
        if column := job.embedding_column:
            matrices = runner.run("vectors", embedded, vectors.copy_column, corpus, column)
        blocks = vectors.by_block(corpus, matrices)
        searched = digest(embedded, job.threshold, job.search_recall)
        sample_from = list(zip(files, blocks, strict=True))
        fitted = runner.run("fit", searched, fit, job, corpus.rows, sample_from, tuning)
        route_from = list(zip(corpus.blocks, blocks, strict=True))
        pairs, encoded = runner.run("search", searched, search, fitted, job.threshold, route_from)
        coded = [Coded(own, done.codes) for own, done in zip(blocks, encoded, strict=True)]
        bad_rows = [done.bad_rows for done in encoded]
        links, key = links + pairs, digest(key, searched)
    sources = [
        Source(*own, timed=bool(job.time))
        for own in zip(corpus.blocks, files, bad_rows, strict=True)
    ]
    return Linked(digest(key, job.undated), sources, links, coded, fitted)


def _run_stages(
    runner: Runner, job: Job, tuning: Tuning, corpus: Corpus, claim: Claim, plan: Report
) -> Report:
    linked = _link(runner, job, tuning, corpus, claim.listing)
    sealed = rounds.split(runner, job, tuning, linked)
    published = runner.run("publish", claim.token, publish, job, corpus, sealed, job.output)

    now, _ = list_corpus(job)
    if changed := claims.changed(claim, now):
        raise InputError(f"{changed[0]} changed during the run. Run again on stable input.")
    report = plan.model_copy(update=figures.results(job, linked.fit, sealed, published))
    places = map(corpus.locate, published.bad_positions)
    bad_rows = [f"{shard.name}, row {row}" for shard, row in places]
    keyed_rows = zip(*(source.files.keyed_rows for source in linked.sources), strict=True)
    warnings = [
        *plan.warnings,
        *notices.late_shards(claims.arrived(claim, now)),
        *notices.empty_keys(job, list(map(sum, keyed_rows))),
        *notices.notices(job, report, sealed.assignment.picks, bad_rows),
    ]
    timings = {name: round(seconds, 2) for name, seconds in runner.seconds.items()}
    report = report.model_copy(update={"warnings": warnings, "timings": timings})
    notices.enforce(job, report)
    return claims.finish(job.output, report, published.files)
