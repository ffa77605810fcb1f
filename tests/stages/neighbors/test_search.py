"""The two halves of the search, against all pairs that share a cell."""

from contextlib import suppress

import numpy as np
import pytest

from kinsplit.config.tuning import Tuning
from kinsplit.kernel import rounding, shared_cells
from kinsplit.stages.components.forest import LINK
from kinsplit.stages.neighbors.search import link_candidates
from kinsplit.storage import scratch
from tests import corpora, reference
from tests.steps import replace_work


class SearchedError(Exception):
    """Ends a run after its search."""


@pytest.fixture
def search(split, monkeypatch, tmp_path):
    """Returns a search's links, the rows' cells and codes, its prefilter, and its candidates."""

    def run(x, **tuning):
        work, found = link_candidates.work, []

        def watched(executor, fit, threshold, sources, candidates):
            links = scratch.load(work(executor, fit, threshold, sources, candidates), LINK)
            cells = fit.tree().route(codes := fit.quantizer().encode(x)[0], fit.probing)[0]
            found.extend([links, cells, codes.astype(int), fit.search_prefilter(threshold)])
            found.append(sum(map(scratch.count, candidates.rows)))
            raise SearchedError

        replace_work(monkeypatch, link_candidates, watched)
        with suppress(SearchedError):
            split(corpora.write(tmp_path, x), Tuning(exact_rows=0, **tuning), search_recall=0.8)
        return found

    return run


@pytest.mark.parametrize(
    ("sketch", "cell_rows", "task_bytes"),
    [(16, 40, None), (0, 40, None), pytest.param(16, 900, 2**16, marks=pytest.mark.slow)],
)
def test_the_links_connect_what_all_pairs_in_a_cell_do(search, sketch, cell_rows, task_bytes):
    rng = np.random.default_rng(sketch + cell_rows)
    x, centres = corpora.with_copies(rng, 1500, 160), corpora.unrelated(rng, 1, 160)
    blob = corpora.turned(rng, np.tile(centres, (700, 1)), rng.uniform(0.93, 0.97, 700))
    # Exact copies, and rows that have the code of another but not its bytes.
    x = np.concatenate([x, blob, x[:100], x[:100], 2 * x[50:150], np.zeros((5, 160))])
    x = rng.permutation(x).astype(np.float32)
    sizes = {"cell_rows": cell_rows, "task_bytes": task_bytes, "partition_rows": 900}
    links, cells, codes, prefilter, _ = search(x, sketch_length=sketch, **sizes)
    usable = np.flatnonzero(rounding.usable(x))
    pairs = {(usable[a], usable[b]) for a, b in reference.pairs(x[usable], x[usable], 0.9)}
    in_cells = [{*listed} - {-1} for listed in cells.tolist()]
    meeting = {(a, b) for a, b in pairs if in_cells[a] & in_cells[b]}
    assert len(meeting) < len(pairs) or cell_rows > 100
    if sketch:
        a, b = np.array([*meeting]).T
        squares = (codes[a] - codes[b]) ** 2
        distances = np.stack([squares[:, :sketch].sum(axis=1), squares.sum(axis=1)], axis=1)
        is_close = (distances <= prefilter.limits).all(axis=1)
        assert is_close.mean() > 0.9
        meeting = {*zip(a[is_close], b[is_close], strict=True)}
    found = {*links[["a", "b"]].tolist()}
    assert found <= meeting
    ours, theirs = (reference.components(len(x), edges) for edges in (found, meeting))
    assert reference.partition(ours) == reference.partition(theirs)


def test_only_the_vectors_of_rows_with_a_pair_are_moved(search):
    rng = np.random.default_rng(0)
    x = corpora.unrelated(rng, 2000, 64)
    x[:50] = corpora.turned(rng, x[50:100], 0.999)
    links, *_, candidates = search(x, cell_rows=100)
    assert (len(links), candidates) == (50, 100)


def test_a_pair_is_marked_in_the_shared_cell_that_is_nearest_to_both():
    rng = np.random.default_rng(0)
    cells = np.argsort(rng.random((400, 7)), axis=1)[:, :4].astype(np.int32)
    a, b, is_marked = np.arange(200), np.arange(200, 400), np.zeros(cells.shape, bool)
    shared_cells.mark_best(cells, a, b, is_marked)
    for pair in np.stack([a, b], axis=1):
        one, other = cells[pair].tolist()
        _, best = min((one.index(cell) + other.index(cell), cell) for cell in {*one} & {*other})
        assert cells[pair][is_marked[pair]].tolist() == [best, best]
