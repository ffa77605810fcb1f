"""Every set of instructions gives the same numbers, and what is compiled is kept."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kinsplit.kernel.target import FASTEST_FIRST, FEATURES, INSTRUCTIONS

AVX2 = ["avx", "avx2", "f16c", "fma"]
AVX512 = [*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"]
PROCESSORS = {"portable": [], "avx2": AVX2, "avx512": AVX512}
SCAN = """
import numpy as np
from kinsplit.kernel import panels, scan, target
codes = np.zeros((9, 32), np.int8)
"""


def python(features, *arguments, **environment):
    if features is not None:
        listed = ",".join(f"+{name}" for name in features)
        environment |= {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": listed}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [choice.name for choice in FASTEST_FIRST if choice.needs < INSTRUCTIONS.needs]
)
def test_the_kernels_pass_their_tests_with_each_slower_set_of_instructions(name):
    features = [feature for feature in PROCESSORS[name] if feature in FEATURES]
    assert python(features, "-c", SCAN + "print(target.INSTRUCTIONS.name)").strip() == name
    python(features, "-m", "pytest", Path(__file__).with_name("test_kernels.py"))


@pytest.mark.slow
def test_a_second_process_compiles_nothing(tmp_path):
    script = SCAN + "panels.pack(codes, 8); print(sum(panels._pack.stats.cache_misses.values()))"
    runs = [python(None, "-c", script, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert runs == ["1\n", "0\n"]


@pytest.mark.slow
def test_a_damaged_or_foreign_cache_file_is_compiled_again(tmp_path):
    script = """
import numpy as np
from kinsplit.kernel import union_find as u
sets = np.arange(3)
u.join(sets, np.array([1]), np.array([2]))
misses = (sum(kernel.stats.cache_misses.values()) for kernel in (u._join, u._roots))
print(u.roots(sets, np.arange(3)), *misses)
"""

    def run():
        return python(None, "-c", script, NUMBA_CACHE_DIR=str(tmp_path)).strip()

    assert run() == "[0 1 1] 1 1"
    [join], [roots] = (list(tmp_path.rglob(f"union_find.{name}*")) for name in ("_join", "_roots"))
    whole = roots.read_bytes()
    for damage in (b"", whole[:-100] + bytes(100), join.read_bytes()):
        roots.write_bytes(damage)
        assert run() == "[0 1 1] 0 1"
    assert run() == "[0 1 1] 0 0"
