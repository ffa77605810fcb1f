"""The stages of `run`, from links to its report."""

from functools import partial
from typing import Any

from kinsplit.attempts import Command
from kinsplit.errors import UnsplittableError
from kinsplit.history.bridges import name_bridges
from kinsplit.history.figures import continuation, published_before, scoring
from kinsplit.history.previous import continued
from kinsplit.history.remember import remember
from kinsplit.linking import Gathered, Linker
from kinsplit.output import examples, figures, manifest, notices, overview, vault
from kinsplit.output.files import Staged
from kinsplit.output.stage import Published, publish
from kinsplit.planning import Planned
from kinsplit.references import listing as matches
from kinsplit.report import Report
from kinsplit.runtime.tasks import Runner
from kinsplit.seal import rounds
from kinsplit.seal.rounds import Sealed


def _split(runner: Runner, planned: Planned, plan: Report) -> tuple[Report, list[Staged]]:
    job, tuning, corpus, claim = planned.job, planned.tuning, planned.corpus, planned.claim
    gathered = Linker(runner, planned).link()
    linked, inputs, about_rows = gathered.linked, gathered.inputs, gathered.notices
    try:
        sealed = rounds.split(runner, job, tuning, linked, continued(job, planned.previous))
    except UnsplittableError as error:
        # A placeholder key or a wrong clock may be the cause.
        causes = (f"Also: {own.message} {own.remedy}" for own in about_rows)
        raise UnsplittableError("\n".join([str(error), *causes])) from None
    published = runner.run("publish", claim.token, publish, job, corpus, sealed, job.output)
    files, additions, fingerprints = _publish_more(runner, planned, gathered, sealed, published)
    additions |= _views(runner, planned, gathered, sealed, published)
    sections = figures.results(job, linked.fit, sealed, published, fingerprints) | additions
    report = plan.model_copy(update=sections | {"inputs": plan.inputs.model_copy(update=inputs)})
    places = map(corpus.locate, published.bad_positions)
    bad_rows = [f"{shard.name}, row {row}" for shard, row in places]
    warnings = [*about_rows, *notices.notices(job, report, sealed.assignment.picks, bad_rows)]
    warnings += published_before(job, planned.previous)
    report = report.model_copy(update={"warnings": warnings})
    notices.enforce(job, report)
    if job.vault:
        arguments = (
            job.vault,
            claim.fingerprint,
            sealed.blocks,
            sealed.assignment,
            published.extras,
        )
        runner.run("publish", (claim.token, "vault"), vault.write, *arguments)
    return report, published.files + files


def _views(
    runner: Runner, planned: Planned, gathered: Gathered, sealed: Sealed, published: Published
) -> dict[str, Any]:
    """The sections that the page draws."""
    job, assignment = planned.job, sealed.assignment
    place = partial(manifest.placed, assignment, bool(job.vault))
    rows = examples.Rows.of(job, planned.corpus, sealed.blocks, gathered.joined, place)
    arguments = (rows, sealed.grouping.forest, published.times)
    seen = runner.run("publish", (planned.claim.token, "overview"), overview.survey, *arguments)
    return {
        "examples": seen.examples,
        "timeline": seen.timeline,
        "curve": overview.curve(seen.pair_counts, job.threshold),
        "group_sizes": overview.group_sizes(sealed.grouping.sizes),
    }


def _publish_more(
    runner: Runner, planned: Planned, gathered: Gathered, sealed: Sealed, published: Published
) -> tuple[list[Staged], dict[str, Any], dict[str, str]]:
    """The history and the matches, their sections of the report, and the sets' fingerprints."""
    job, corpus, token, previous = (
        planned.job,
        planned.corpus,
        planned.claim.token,
        planned.previous,
    )
    arguments: tuple[Any, ...] = (job, corpus, planned.claim.listing, sealed, gathered.chain)
    remembered = runner.run("publish", (token, "history"), remember, *arguments)
    files = remembered.files
    sections: dict[str, Any] = {
        "references": [own.figures(job.group_by) for own in gathered.references]
    }
    if gathered.references:
        arguments = (job.output, job.group_by, corpus, gathered.linked.sources, gathered.references)
        files = files + runner.run("publish", (token, "matches"), matches.write, *arguments)
    if previous and gathered.recalled:
        bridges = []
        if remembered.changes["bridged"]:
            bridges = runner.run("publish", (token, "bridges"), name_bridges, sealed)
        sections["previous"] = continuation(
            job, previous, gathered.recalled, published, remembered, bridges
        )
    sections["scoring"] = scoring(job, planned.claim.fingerprint, previous, remembered.fingerprints)
    return files, sections, remembered.fingerprints


RUN = Command(_split, notices.enforce)
