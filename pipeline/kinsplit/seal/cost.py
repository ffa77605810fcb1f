"""When an exact seal is too dear, and what a sampled one can claim."""

import math

from scipy.special import betaincinv

from kinsplit.errors import SettingsError
from kinsplit.job import Job

#: The exact seal is refused only past both. Up to the first it is linear in the corpus.
MAX_HELD_OUT_ROWS = 250_000
MAX_COMPARISONS = 10**13


def _is_dear(queries: int, rows: int) -> bool:
    return queries > MAX_HELD_OUT_ROWS and queries * rows > MAX_COMPARISONS


def may_be_refused(job: Job, rows: int) -> bool:
    """Whether any number of rows to seal could be past the limit."""
    return job.has_vectors and job.seal == "exact" and _is_dear(rows, rows)


def fold_share(job: Job, rows: int, sample_rows: int) -> float:
    """The share of the rows in train that are sealed."""
    if not (job.folds and job.has_vectors):
        return 0
    return min(1, sample_rows / rows) if "sample" in (job.seal, job.fold_seal) else 1


def held_out_share(job: Job, held_out_rows: int, group_rows: int, sample_rows: int) -> float:
    """Below 1, the seal takes this share of the held-out rows, and no others of their groups."""
    if job.seal != "sample" or group_rows <= sample_rows:
        return 1
    return min(math.nextafter(1, 0), sample_rows / max(1, held_out_rows))


def skips_screen(job: Job, held_out_rows: int, deleted_rows: int) -> bool:
    """Whether deleted training rows are too dear to compare, for a job that accepts a sample."""
    return job.seal == "sample" and _is_dear(held_out_rows, deleted_rows)


def check_folds(job: Job, rows: int) -> None:
    if job.folds and job.fold_seal == "exact" and may_be_refused(job, rows):
        raise SettingsError(
            f"Sealing the folds compares all {rows:,} rows with each other, which takes "
            f"{rows * rows:.1e} comparisons, and the limit is {MAX_COMPARISONS:.0e}. Pay for it "
            "with --seal exact-any-cost, or accept a confidence bound with --fold-seal sample."
        )


def check_references(job: Job, vectors: int, rows: int) -> None:
    if _is_dear(vectors, rows) and job.seal != "exact-any-cost":
        raise SettingsError(
            f"Comparing {vectors:,} reference vectors with {rows:,} rows takes "
            f"{vectors * rows:.1e} comparisons, and the limit is {MAX_COMPARISONS:.0e}. Give at "
            f"most {MAX_HELD_OUT_ROWS:,}, or pay for it with --seal exact-any-cost."
        )


def check(job: Job, queries: int, rows: int) -> None:
    """`queries` are the rows to seal: the held-out ones, and the others of their groups."""
    if _is_dear(queries, rows) and may_be_refused(job, rows):
        fewer = f"Hold out groups of at most {MAX_HELD_OUT_ROWS:,} rows in all, pay"
        raise SettingsError(
            f"Sealing {queries:,} rows of held-out groups against {rows:,} takes "
            f"{queries * rows:.1e} comparisons, and the limit is {MAX_COMPARISONS:.0e}. "
            f"{fewer if job.command == 'run' else 'Pay'} for it with --seal exact-any-cost, or "
            "accept a confidence bound with --seal sample."
        )


def leak_bound(sampled: int, leaking: int, confidence: float) -> float:
    """The one-sided Clopper-Pearson bound on the share of rows that leak."""
    if leaking >= sampled:
        return 1.0
    return float(betaincinv(leaking + 1, sampled - leaking, confidence))
