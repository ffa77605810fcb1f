"""The search of a continued split: with the old cells, and among the rows near a fresh one."""

from collections.abc import Sequence

from kinsplit.engine import Loop, stage
from kinsplit.features.history.loading import LoadedHistory
from kinsplit.features.history.previous import Previous
from kinsplit.features.history.stored_fit import restore_fit
from kinsplit.stages.members import RowSource
from kinsplit.stages.neighbors.narrowing import narrow_search
from kinsplit.stages.neighbors.search import Index, search_pairs
from kinsplit.tables.vectors import Vectors

#: Past either of these, new cells are fitted and all rows are searched again.
_MAX_FRESH_SHARE, _MAX_GROWTH = 0.25, 2


@stage("search", runs=["fit", "near"])
def continue_search(
    run: Loop,
    previous: Previous,
    history: LoadedHistory,
    threshold: float,
    sources: Sequence[RowSource],
    vectors: Sequence[Vectors],
    full_search: Index,
) -> Index:
    """Search only the rows near a fresh one, with the earlier split's IVF cells.

    `full_search` is lazy. It runs instead if too many rows are fresh, the corpus has outgrown the
    cells, or the old fit has no sketch.
    """
    rows, proof = sources[-1].stop, previous.state.proof
    fitted_rows = proof.fitted_rows if proof else 0
    if history.fresh_rows > _MAX_FRESH_SHARE * rows or rows > _MAX_GROWTH * fitted_rows:
        return run(full_search)
    # Without a sketch, the codes rule nothing out.
    if not (fit := run(restore_fit(previous))).search_sketch:
        return run(full_search)
    files, only = run(narrow_search(fit, threshold, sources, vectors, history.cell_urls))
    links = run(search_pairs(fit, threshold, sources, vectors, only)).links
    return Index(fit, fitted_rows, links, files)
