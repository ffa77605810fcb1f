"""The plan stage: all that can be found wrong before the output is claimed."""

from dataclasses import dataclass
from typing import Any

from kinsplit import forecast
from kinsplit.errors import SettingsError
from kinsplit.incremental.previous import Previous
from kinsplit.job import Job
from kinsplit.output import figures, input_notices
from kinsplit.output.claim import Claim
from kinsplit.output.files import PENDING
from kinsplit.reading.corpus import Corpus
from kinsplit.reading.folders import Stray
from kinsplit.reading.headers import Headers
from kinsplit.reading.listing import absolute
from kinsplit.reading.others import Others
from kinsplit.report import Report
from kinsplit.runtime import access, checkup, cluster, store
from kinsplit.runtime.checkup import Presence
from kinsplit.runtime.cluster import Size
from kinsplit.runtime.work import Work
from kinsplit.seal import cost
from kinsplit.tuning import Tuning

_INPUTS = ("metadata", "embeddings", "join", "pairs", "reference_embeddings", "reference_metadata")


def default_work(output: str, vault: str | None) -> str:
    """The scratch holds every label, so it belongs with the vault if there is one."""
    return f"{vault}/_work" if vault else f"{output}.work"


def with_absolute_urls(job: Job) -> Job:
    inputs: dict[str, Any] = {name: getattr(job, name) for name in _INPUTS}
    urls = [url.removeprefix("@") for own in inputs.values() for url in own]
    urls += [url.removeprefix("@") for _, url in job.more_tables]
    access.check_options_apply(
        [*urls, job.output, job.work or "", job.vault or "", *job.earlier_outputs]
    )
    output = store.absolute(job.output)
    vault = job.vault and store.absolute(job.vault)
    earlier = list(dict.fromkeys(map(store.absolute, job.earlier_outputs)))
    if vault and any(f"{vault}/".startswith(f"{own}/") for own in (output, *earlier)):
        raise SettingsError("--vault must be outside --output and --previous, which get published.")
    work = store.absolute(job.work) if job.work else default_work(output, vault)
    if f"{work}/".startswith(f"{output}/"):
        raise SettingsError("--work must be outside --output, which is kept for the result.")
    if not job.work and access.protocol(output) and output.count("/") == 2:
        raise SettingsError(f"--output {output} is a whole bucket. Name a folder in it.")
    inputs = {name: tuple(map(absolute, own)) for name, own in inputs.items()}
    inputs |= {flag[2:]: absolute(url) for flag, url in job.more_tables}
    if output in earlier:
        raise SettingsError("--previous is never changed, so --output must be a new folder.")
    folders: dict[str, Any] = {"output": output, "work": work, "vault": vault}
    if earlier:
        folders |= {"previous": earlier[0], "also_previous": tuple(sorted(earlier[1:]))}
    return job.model_copy(update=folders | inputs)


@dataclass(frozen=True)
class Planned:
    """A job whose headers are in order."""

    job: Job
    tuning: Tuning
    work: Work
    claim: Claim
    headers: Headers
    corpus: Corpus
    others: Others
    previous: Previous | None
    strays: list[Stray]
    #: By `time.perf_counter`.
    started: float

    def report(self, size: Size) -> Report:
        """That of a dry run. Raises if workers of this size rule the job out."""
        cost.check_references(self.job, self.others.reference_vectors, self.corpus.rows)
        estimates = forecast.plan(self.job, self.corpus, size, self.tuning, self.others)
        plan = figures.planned(self.job, self.corpus, self.claim, estimates)
        return plan.model_copy(update={"warnings": input_notices.skipped_files(self.strays)})

    def check_cluster(self, presence: Presence) -> Size:
        job, client, listing = self.job, presence.client, self.claim.listing
        presence.wait()
        checkup.check_versions(client)
        checkup.warn_of_profilers(client)
        self.report(size := cluster.size_of(client))
        tables = (listing.metadata, listing.embeddings, *listing.joins, *listing.others.values())
        shards = [own.file for table in tables for own in table[:1]]
        folders = [self.work.url, f"{job.output}/{PENDING}", *filter(None, [job.vault])]
        checkup.check_reach(client, shards, folders)
        return size
