"""The instructions that this process compiles for, and the cache of what it compiled."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import numba
import numpy as np
from numba.core.codegen import get_host_cpu_features

from kinsplit.kernel import cache_files

F = TypeVar("F", bound=Callable[..., Any])


class Instructions(NamedTuple):
    """How a tile's scores are summed: in `vectors` registers of `lanes` sums for each row."""

    name: str
    needs: set[str]
    #: The LLVM intrinsic that multiplies bytes, or None for plain arithmetic.
    intrinsic: str | None
    #: Products that one instruction adds to each sum. It is also the sum's size in bytes.
    group: int
    lanes: int
    vectors: int
    #: The one that multiplies 16-bit numbers and adds them in pairs, and the sums that it gives.
    pair_intrinsic: str | None = None
    pair_lanes: int = 8
    #: Whether Arm's `sdot` takes the intrinsic's place. Its factors are both signed.
    is_signed: bool = False


_WIDE_PAIRS = ("x86.avx512.pmaddw.d.512", 16)
FASTEST_FIRST = (
    Instructions(
        "avx512-vnni", {"avx512bw", "avx512vnni"}, "x86.avx512.vpdpbusd.512", 4, 16, 4, *_WIDE_PAIRS
    ),
    Instructions("avx512", {"avx512bw"}, "x86.avx512.pmaddubs.w.512", 2, 32, 2, *_WIDE_PAIRS),
    Instructions("avx2", {"avx2"}, "x86.avx2.pmadd.ub.sw", 2, 16, 2, "x86.avx2.pmadd.wd"),
    Instructions("neon-dot", {"dotprod"}, None, 4, 4, 4, is_signed=True),
    Instructions("portable", set(), None, 2, 16, 2),
)

_chosen = vars(numba.config)["CPU_FEATURES"]
_listed = get_host_cpu_features() if _chosen is None else _chosen
#: What numba compiles for. Its cache is keyed by the same list, so workers may share one.
FEATURES = {name[1:] for name in _listed.split(",") if name.startswith("+")}
# LLVM does not list Arm's dot product among a host's features. NumPy asks the system.
_extensions: Any = np.show_config(mode="dicts")["SIMD Extensions"]
if _chosen is None and any("ASIMDDP" in _extensions.get(n, ()) for n in ("baseline", "found")):
    FEATURES.add("dotprod")
INSTRUCTIONS = next(choice for choice in FASTEST_FIRST if choice.needs <= FEATURES)

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))


def compiled(function: F, fastmath: set[str] | bool = False) -> F:
    """The function as machine code, built at its first call and then kept on disk."""
    # numba notices changes only to the file that has a function, not to those that it calls into.
    function.__qualname__ += hashlib.sha256(_SOURCES + INSTRUCTIONS.name.encode()).hexdigest()[:8]
    options: dict[str, Any] = {"nogil": True, "fastmath": fastmath, "error_model": "numpy"}
    try:
        dispatcher = numba.njit(cache=True, **options)(function)
    except RuntimeError:
        # Neither the package's folder nor the user's cache folder is writable.
        return cast("F", numba.njit(**options)(function))
    cache_files.use_for(dispatcher)
    return cast("F", dispatcher)


def compiled_with_any_sum_order(function: F) -> F:
    return compiled(function, {"reassoc", "contract"})
