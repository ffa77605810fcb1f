"""The inner loops, compiled by numba for the processor that runs them."""
