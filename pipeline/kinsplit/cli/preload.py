"""Imported for its effect by the process that a command's local workers are forked from."""

import gc
from importlib import import_module

# Imports make no garbage, and looking for some would delay every run by a quarter of a second.
gc.disable()
# Arrow would load pandas in every worker.
for name in ("pandas", "kinsplit.cli.main", "kinsplit.pipelines.inspecting"):
    import_module(name)
# numba sets itself up at the first call of any kernel.
row = import_module("numpy").arange(1)
import_module("kinsplit.kernel.union_find").roots(row, row)
gc.freeze()
gc.enable()
