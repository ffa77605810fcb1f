"""The search of a continued split: with the old cells, and among the rows near a fresh one."""

from collections.abc import Sequence

from kinsplit.engine import Loop, stage
from kinsplit.features.history.loading import LoadedHistory
from kinsplit.features.history.previous import Previous
from kinsplit.features.history.stored_fit import restore_fit
from kinsplit.stages.members import RowSource
from kinsplit.stages.neighbors.candidates import find_candidates
from kinsplit.stages.neighbors.encoding import encode_vectors, with_codes
from kinsplit.stages.neighbors.narrowing import narrow_search
from kinsplit.stages.neighbors.search import Index, link_candidates
from kinsplit.tables.vectors import Vectors

#: Past either of these, new cells are fitted and all rows are searched again.
_MAX_FRESH_SHARE, _MAX_GROWTH = 0.25, 2


@stage("search", runs=["fit", "encode", "near"])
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
    files, _ = run(encode_vectors(fit.quantizer_url, sources, vectors, None, False))
    sources = with_codes(sources, vectors, files)
    cells, only = run(narrow_search(fit, threshold, sources, history.cell_urls))
    found = run(find_candidates(fit, threshold, sources, only))
    links = run(link_candidates(fit, threshold, sources, found))
    return Index(fit, fitted_rows, links, files, cells)
