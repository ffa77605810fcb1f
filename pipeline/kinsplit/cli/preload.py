"""Imported for its effect by the process that a command's local workers are forked from."""

import gc

import numpy as np
import pandas  # noqa: F401  (Arrow would load it in every worker)

import kinsplit.cli.main
import kinsplit.inspecting  # noqa: F401
from kinsplit.kernel import sets

# numba sets itself up at the first call of any kernel.
sets.roots(np.arange(1), np.arange(1))
gc.freeze()
