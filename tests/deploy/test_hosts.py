"""A cluster of four hosts, which loses both its workers in the middle of a run and gains one."""

import sys

from tests.bench import corpus
from tests.deploy import hosts
from tests.deploy.programs import BIN, ROOT, run
from tests.servers import program


def manifests(output):
    return {path.relative_to(output): path.read_bytes() for path in output.glob("manifest/*/*")}


def test_hosts_that_come_and_go_give_the_manifests_of_one_machine(tmp_path):
    program("ip"), program("minio")
    corpus.write(source := tmp_path / "corpus", corpus.Shape(120_000, dimensions=128))
    inputs = [f"--{name}={source / name}" for name in ("metadata", "embeddings")]
    run(BIN / "kinsplit", "run", *inputs, *hosts.FLAGS, "--workers=1", "--output", tmp_path / "one")
    apart = ["--user", "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]
    run(
        program("unshare"),
        *apart,
        "--mount-proc",
        sys.executable,
        "-m",
        hosts.__name__,
        tmp_path,
        cwd=ROOT,
    )
    assert len(expected := manifests(tmp_path / "one")) > 4
    assert manifests(tmp_path / "hosts") == expected
