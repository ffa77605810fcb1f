import gc
import io
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from kinsplit.stages.neighbors import fit
from kinsplit.tables.formats import npy


def test_headers_can_be_parsed_in_many_threads_at_once(tmp_path):
    """A collection that switches threads within Python's parser breaks some of its releases."""
    np.save(file := io.BytesIO(), np.ones((3, 2)))
    url, data = fit._write(str(tmp_path / "fit"), ones=np.ones((3, 2))), file.getvalue()

    def parse(depth):
        if depth > 1:
            return parse(depth - 2)
        if depth:
            return len(fit._read(url)["ones"])
        return npy.parse_header("", "", data, len(data)).rows

    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.sleep(1e-5))
    gc.set_threshold(5, 10**6, 10**6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(parse, range(40))) == {3}
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()
