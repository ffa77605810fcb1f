"""When an exact seal is too dear, and what a sampled one can claim."""

from scipy.special import betaincinv

from kinsplit.errors import SettingsError
from kinsplit.job import Job

#: The exact seal is refused only past both. Up to the first it is linear in the corpus.
MAX_HELD_OUT_ROWS = 250_000
MAX_COMPARISONS = 10**13


def _is_dear(queries: int, rows: int) -> bool:
    return queries > MAX_HELD_OUT_ROWS and queries * rows > MAX_COMPARISONS


def covers_folds(job: Job, rows: int) -> bool:
    """Whether the seal takes all rows, and not only the held-out ones."""
    is_affordable = job.seal == "exact-any-cost" or (
        job.seal == "exact" and not _is_dear(rows, rows)
    )
    return bool(job.folds) and job.has_vectors and is_affordable


def check_references(job: Job, vectors: int, rows: int) -> None:
    if _is_dear(vectors, rows) and job.seal != "exact-any-cost":
        raise SettingsError(
            f"Comparing {vectors:,} reference vectors with {rows:,} rows takes "
            f"{vectors * rows:.1e} comparisons, and the limit is {MAX_COMPARISONS:.0e}. Give at "
            f"most {MAX_HELD_OUT_ROWS:,}, or pay for it with --seal exact-any-cost."
        )


def check(job: Job, held_out_rows: int, rows: int) -> None:
    comparisons = held_out_rows * rows
    if _is_dear(held_out_rows, rows) and job.has_vectors and job.seal == "exact":
        pay = f"Hold out at most {MAX_HELD_OUT_ROWS:,} rows, pay" if job.command == "run" else "Pay"
        raise SettingsError(
            f"Sealing {held_out_rows:,} held-out rows against {rows:,} takes {comparisons:.1e} "
            f"comparisons, and the limit is {MAX_COMPARISONS:.0e}. {pay} for it with "
            "--seal exact-any-cost, or accept a confidence bound with --seal sample."
        )


def leak_bound(sampled: int, leaking: int, confidence: float) -> float:
    """The one-sided Clopper-Pearson bound on the share of rows that leak."""
    if leaking >= sampled:
        return 1.0
    return float(betaincinv(leaking + 1, sampled - leaking, confidence))
