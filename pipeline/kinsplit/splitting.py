"""The stages of `run`, from links to its report."""

from functools import partial
from typing import Any

from kinsplit.assignment.outlook import Outlook
from kinsplit.assignment.rules import Assignment
from kinsplit.attempts import Command
from kinsplit.errors import UnsplittableError
from kinsplit.groups.members import Grouped
from kinsplit.incremental.bridges import name_bridges
from kinsplit.incremental.figures import continuation, published_before, scoring
from kinsplit.incremental.forgetting import forget
from kinsplit.incremental.previous import continued
from kinsplit.incremental.remember import Chain, Remembered, remember
from kinsplit.linking import Gathered, Linker
from kinsplit.output import (
    acceptance,
    examples,
    figures,
    manifest,
    notices,
    overview,
    telling_ids,
    vault,
    verdict,
)
from kinsplit.output.files import Staged
from kinsplit.output.manifest import Private
from kinsplit.output.stage import Published, publish
from kinsplit.planning import Planned
from kinsplit.references import listing as matches
from kinsplit.report import Notice, Report
from kinsplit.runtime.tasks import Runner
from kinsplit.seal import rounds
from kinsplit.seal.rounds import Sealed
from kinsplit.series import siblings


def _split(runner: Runner, planned: Planned, plan: Report) -> tuple[Report, list[Staged]]:
    job, tuning, corpus, claim = planned.job, planned.tuning, planned.corpus, planned.claim
    gathered = Linker(runner, planned).link()
    linked, inputs, about_rows = gathered.linked, gathered.inputs, gathered.notices

    def vet(blocks: list[Grouped], assignment: Assignment, ahead: Outlook | None) -> None:
        if job.vault:
            runner.run("ids", (linked.key, job.answer_settings()), telling_ids.check, job, blocks)
        if ahead:
            warned = plan.model_copy(update={"warnings": about_rows})
            acceptance.foresee(job, warned, assignment.picks, ahead)

    try:
        sealed = rounds.split(runner, job, tuning, linked, continued(job, planned.previous), vet)
    except UnsplittableError as error:
        # A placeholder key or a wrong clock may be the cause.
        causes = (
            f"Also: {own.message} {own.remedy}"
            for own in about_rows
            if own.message not in str(error)
        )
        raise UnsplittableError("\n".join([str(error), *causes])) from None
    published = runner.run("publish", claim.token, publish, job, corpus, sealed, job.output)
    chain, about_forgetting = _without_forgotten(runner, planned, gathered.chain)
    files, private, additions, remembered = _publish_more(
        runner, planned, gathered._replace(chain=chain), sealed, published
    )
    additions |= _views(runner, planned, gathered, sealed, published)
    sections = figures.results(job, linked.fit, sealed, published, remembered.fingerprints)
    sections |= additions
    report = plan.model_copy(update=sections | {"inputs": plan.inputs.model_copy(update=inputs)})
    guarantee = verdict.guarantee(job, report, sealed, published.coverage, remembered.unseen_rows)
    report = report.model_copy(update={"guarantee": guarantee})
    places = map(corpus.locate, published.bad_positions)
    bad_rows = [f"{shard.name}, row {row}" for shard, row in places]
    warnings = [*about_rows, *notices.notices(job, report, sealed.assignment.picks, bad_rows)]
    warnings += [*published_before(job, planned.previous), *about_forgetting]
    report = report.model_copy(update={"warnings": warnings})
    acceptance.enforce(job, report)
    if job.vault:
        arguments = (job.vault, claim.fingerprint, published.private + private)
        runner.run("publish", (claim.token, "vault"), vault.write, *arguments)
    return report, published.files + files


def _without_forgotten(
    runner: Runner, planned: Planned, chain: Chain
) -> tuple[Chain, list[Notice]]:
    """The erased codes have served this run, so no copy that they show is ever held out."""
    if not (listed := planned.others.forgotten):
        return chain, []
    files = [tied.files for tied in chain.blocks]
    arguments = (listed, planned.corpus, files, chain.absent, chain.deleted.codes)
    left = runner.run("forget", planned.claim.token, forget, *arguments)
    deleted = chain.deleted._replace(codes=left.codes)
    return chain._replace(absent=left.absent, deleted=deleted, forgotten=left.rows), left.notices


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
) -> tuple[list[Staged], list[Private], dict[str, Any], Remembered]:
    """The files of the history and the matches, their sections, and the history's counts."""
    job, corpus, token, previous = (
        planned.job,
        planned.corpus,
        planned.claim.token,
        planned.previous,
    )
    arguments: tuple[Any, ...] = (job, corpus, planned.claim.listing, sealed, gathered.chain)
    arguments += (published.hidden_rows, planned.tuning.code_file_rows)
    remembered = runner.run("publish", (token, "history"), remember, *arguments)
    files, private = remembered.files, remembered.private
    sections: dict[str, Any] = {
        "references": [own.figures(job.group_by) for own in gathered.references]
    }
    if gathered.references:
        place = partial(manifest.placed, sealed.assignment, bool(job.vault))
        arguments = (job.output, job.group_by, corpus, sealed.blocks, gathered.references, place)
        matched, aside = runner.run("publish", (token, "matches"), matches.write, *arguments)
        files, private = files + matched, private + aside
    if previous and gathered.recalled:
        bridges = []
        if remembered.changes["bridged"]:
            bridges = runner.run("publish", (token, "bridges"), name_bridges, sealed)
        sections["previous"] = continuation(
            job, previous, gathered.recalled, published, remembered, bridges, sealed.suspect_rows
        )
    sections["scoring"] = scoring(job, planned.claim.fingerprint, previous, remembered.fingerprints)
    return files, private, sections, remembered


RUN = Command(_split, acceptance.enforce, siblings.check_alone)
