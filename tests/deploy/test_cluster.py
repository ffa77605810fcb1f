"""`dask scheduler` and `dask worker` processes that share only a bucket, and speak TLS."""

import os
import shutil
import socket
import ssl
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import pytest
from distributed import Client, Security

from kinsplit.core.processes import WORKER_ENVIRONMENT
from tests.deploy.programs import BIN, PATIENCE_S, ROOT, assert_loopback_only, run, started
from tests.servers import free_port, program

DEFINITIONS = ROOT / "deploy/cluster"
LOOPBACK = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]


def make_certificates(folder):
    program("openssl")
    run(DEFINITIONS / "make-certificates", folder)
    return folder


def host(folder, authority, certificate):
    """The options that start a process with its own folders, and one role's certificate."""
    (folder / "dask").mkdir(parents=True)
    for path in (authority, certificate, DEFINITIONS / "workers.yaml"):
        shutil.copy(path, folder / "dask")
    settings = (DEFINITIONS / "tls.yaml").read_text().replace("/etc/dask/tls", f"{folder}/dask")
    (folder / "dask/tls.yaml").write_text(settings)
    folders = {"DASK_CONFIG": folder / "dask", "TMPDIR": folder, "HOME": folder}
    return {"cwd": folder, "env": folders}


class Cluster(NamedTuple):
    port: int
    certificates: os.PathLike
    client: Client

    @property
    def address(self):
        return f"tls://127.0.0.1:{self.port}"


@pytest.fixture(scope="module")
def cluster(s3, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    certificates, address = make_certificates(folder / "tls"), f"tls://127.0.0.1:{port}"
    authority = certificates / "ca.pem"

    def start(role, name, *flags, **environment):
        options = host(folder / name, authority, certificates / f"{role}.pem")
        options["env"] |= environment
        return started(BIN / "dask", role, *flags, *LOOPBACK, log=folder / f"{name}.log", **options)

    worker = partial(start, "worker", **s3.environment)
    with ExitStack() as stack:
        starts = [start("scheduler", "scheduler", "--protocol=tls", f"--port={port}")]
        starts += [worker(name, address, "--nthreads=1", "--memory-limit=2GiB") for name in "ab"]
        processes = list(map(stack.enter_context, starts))
        security = Security(
            tls_ca_file=str(authority),
            tls_client_cert=str(certificates / "client.pem"),
            require_encryption=True,
        )
        client = Client(address, security=security, timeout=PATIENCE_S, set_as_default=False)
        stack.enter_context(client).wait_for_workers(2, PATIENCE_S)
        assert_loopback_only(*processes)
        yield Cluster(port, certificates, client)


def submit(cluster, certificate, s3, job, output, **options):
    options |= host(job.parent / "driver", cluster.certificates / "ca.pem", certificate)
    options["env"] |= s3.environment | {"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "10s"}
    flags = ["--scheduler", cluster.address, "--output", output]
    return run(BIN / "kinsplit", "run", job, *flags, **options)


def test_a_tls_cluster_gives_the_right_split(cluster, s3, job_file, assert_right):
    done = submit(cluster, cluster.certificates / "client.pem", s3, job_file(), "s3://splits/tls")
    assert "profiler" not in done.stderr
    assert_right("s3://splits/tls")
    tasks = cluster.client.run(lambda dask_worker: dask_worker.state.executed_count)
    assert [address[:6] for address, count in tasks.items() if count] == ["tls://"] * 2


def test_the_workers_are_set_up_like_local_ones(cluster):
    def settings(dask_worker):
        memory = dask_worker.memory_manager
        return dict(os.environ), memory.memory_pause_fraction, memory.memory_spill_fraction

    for environment, pause, map_output in cluster.client.run(settings).values():
        assert {name: environment.get(name) for name in WORKER_ENVIRONMENT} == WORKER_ENVIRONMENT
        assert pause is map_output is False


def test_only_a_client_with_a_certificate_is_greeted(cluster):
    context = ssl.create_default_context(cafile=cluster.certificates / "ca.pem")
    context.check_hostname = False

    def greeting():
        plain = socket.create_connection(("127.0.0.1", cluster.port), PATIENCE_S)
        try:
            with plain, context.wrap_socket(plain) as secured:
                return secured.recv(1)
        except (ssl.SSLError, ConnectionError):
            return b""

    assert not greeting()
    context.load_cert_chain(cluster.certificates / "client.pem")
    assert greeting()


def test_a_driver_of_another_authority_is_refused(cluster, s3, job_file, tmp_path):
    stranger = make_certificates(tmp_path / "other") / "client.pem"
    done = submit(cluster, stranger, s3, job_file(), "s3://splits/stranger", code=None)
    assert done.returncode in (2, 75), done.stderr
    assert cluster.address in done.stderr
    assert not s3.fs.exists("splits/stranger/_SUCCESS")
