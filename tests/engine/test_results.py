"""Results that are no task's stored JSON: those of reductions, and streams."""

from pathlib import Path

import numpy as np
import pytest

from kinsplit.core.errors import LostFileError
from kinsplit.engine import partial_results
from kinsplit.engine.inline import InlineExecutor
from kinsplit.storage import scratch

VALUES = 2**19


def added(parts):
    return sum(values for values, _ in parts), max(len(parts), *(most for _, most in parts))


def filled(number):
    return np.full(VALUES, number), 0


def test_large_results_wait_in_the_scratch_and_few_are_loaded_at_once(stage):
    executor = stage()
    total, most = executor.tree_reduce("sum", filled, [(n,) for n in range(17)], added)
    assert np.array_equal(total, np.full(VALUES, sum(range(17))))
    assert most == 5
    assert len([*Path(executor.folder).rglob("*.passing")]) > 17


def test_a_stored_result_that_was_changed_is_not_unpickled(tmp_path):
    result = partial_results.of(str(tmp_path), filled, 1)
    scratch.write(result.url, partial_results.of("", int, 7).data)
    with pytest.raises(LostFileError, match="damaged"):
        result.load()


def chunks(count):
    return (f"{count}.{n}".encode() for n in range(count))


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_stream_and_a_spread_keep_their_order(stage, tmp_path, is_inline):
    executor, counts = (
        InlineExecutor("test", str(tmp_path)) if is_inline else stage(),
        [2, 0, 1] * 4,
    )
    streamed = [bytes(chunk) for chunk in executor.stream("chunks", chunks, counts)]
    assert streamed == [chunk for count in counts for chunk in chunks(count)]
    assert all(path.suffix == ".done" for path in tmp_path.rglob("_ks*"))
    assert executor.spread("text", str, counts, 5) == [*map(str, counts)]
