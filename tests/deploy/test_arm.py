"""The kernels on 64-bit Arm, under qemu: with NEON's dot product, they give the same pairs."""

import sys

import numpy as np
import pytest

from tests.deploy.programs import BIN, ROOT, run
from tests.kernel.test_kernels import extreme_codes
from tests.servers import program

#: Where Debian's libc6-arm64-cross has Arm's C library.
SYSTEM = "/usr/aarch64-linux-gnu"
CHOICE = "from kinsplit.kernel.target import INSTRUCTIONS; print(INSTRUCTIONS.name)"
PAIRS = """
import hashlib, sys
import numpy as np
from kinsplit.kernel import panels, scan
from kinsplit.kernel.nearest import Nearest

codes, found = np.load(sys.argv[1]), []
for sketch, limit in ((4, 300), (36, 9000), (128, 30_000)):
    packed, start = panels.pack(codes, sketch), 0
    while start < len(codes):
        limits = scan.Limits(limit, 30_000)
        start, a, b = scan.close_codes(codes, start, codes, packed, limits, True)
        found.append(sketch * len(codes) ** 2 + a * len(codes) + b)
nearest = Nearest(codes, 8, 900)
nearest.offer(np.arange(len(codes)), panels.pack(codes[:150], 128), 0)
pairs = np.sort(np.concatenate(found))
print(len(pairs), hashlib.sha256(pairs.tobytes() + nearest.result()[0].tobytes()).hexdigest())
"""


@pytest.fixture(scope="module")
def on_arm(tmp_path_factory):
    """Runs Python on an emulated processor, with the image's packages."""
    folder, version = tmp_path_factory.mktemp("arm"), "{}.{}".format(*sys.version_info)
    qemu, packages = program("qemu-aarch64"), folder / "packages"
    create = [program("micromamba"), "create", "-q", "-y", "--no-pyc", "-p", folder / "python"]
    run(*create, "-c", "conda-forge", "--platform", "linux-aarch64", f"python={version}")
    install = [BIN / "uv", "pip", "install", "--python", sys.executable, "--target", packages]
    install += [
        "--python-platform",
        "aarch64-manylinux_2_36",
        "-c",
        ROOT / "deploy/requirements.txt",
    ]
    run(*install, "numba", "pyarrow", "pydantic", "dask")
    run(sys.executable, "-m", "compileall", "-q", packages / "numba", packages / "numpy", code=None)
    settings = {
        "PYTHONPATH": f"{packages}:{ROOT / 'pipeline'}",
        "NUMBA_CACHE_DIR": folder / "cache",
    }

    def python(processor, *arguments):
        command = [qemu, "-cpu", processor, "-L", SYSTEM, folder / "python/bin/python"]
        return run(*command, "-c", *arguments, env=settings).stdout.split()

    return python


def test_a_processor_without_the_dot_product_gets_plain_arithmetic(on_arm):
    assert on_arm("cortex-a72", CHOICE) == ["portable"]


def test_the_dot_product_gives_the_pairs_and_cells_of_this_processor(on_arm, tmp_path):
    np.save(path := tmp_path / "codes.npy", extreme_codes(np.random.default_rng(0), 150, 128))
    here = run(sys.executable, "-c", PAIRS, path).stdout.split()
    assert int(here[0]) > 10_000
    assert on_arm("neoverse-n1", f"{CHOICE}\n{PAIRS}", path) == ["neon-dot", *here]
