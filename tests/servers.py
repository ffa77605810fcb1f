"""S3 servers on loopback, and a proxy that counts, delays and breaks their requests."""

import http.client
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest
import s3fs

KEY, SECRET = "kinsplit-test-key", "hunter2-not/for+logs"
log = logging.getLogger(__name__)


def program(name):
    """The path of a system program. Without it the test is skipped, except in CI."""
    path = shutil.which(name)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH")
    return path


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class S3(NamedTuple):
    endpoint: str

    @property
    def options(self):
        return {"key": KEY, "secret": SECRET, "endpoint_url": self.endpoint}

    @property
    def flags(self):
        return [f"--storage-option={name}={value}" for name, value in self.options.items()]

    @property
    def environment(self):
        names = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
        return dict(zip(names, self.options.values(), strict=True))

    @property
    def fs(self):
        return s3fs.S3FileSystem(**self.options, use_listings_cache=False)


@contextmanager
def running(command, **environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | environment, **quiet
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(command, ready_url, **environment):
    """Run a server, from when the URL answers."""
    with running(command, **environment) as server:
        for _ in range(1200):
            assert server.poll() is None, f"{command[0]} ended with {server.returncode}"
            with suppress(OSError), urllib.request.urlopen(ready_url):
                break
            time.sleep(0.05)
        yield


@contextmanager
def moto():
    url = f"http://127.0.0.1:{(port := free_port())}"
    with serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], url):
        yield S3(url)


@contextmanager
def minio(folder, host="127.0.0.1"):
    address = f"{host}:{free_port()}"
    command = [program("minio"), "server", "--quiet", "--address", address, folder / "data"]
    command += ["--certs-dir", folder / "certificates"]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {f"MINIO_{name}": value for name, value in settings.items()}
    with serving(command, f"http://{address}/minio/health/cluster", **environment):
        yield S3(f"http://{address}")


@dataclass
class Request:
    method: str
    path: str
    sent_bytes: int = 0
    received_bytes: int = 0


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, size = self.server, int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, size)
        proxy.requests.append(request)
        fault = proxy.fault(request)
        time.sleep(proxy.delay_s)
        if fault == "broken write":
            return self.hang_up(self.rfile.read(size // 2))
        body = self.rfile.read(size)
        if fault == "timeout":
            return self.hang_up(self.rfile.read(1))
        if fault in ("503", "403"):
            code = "SlowDown" if fault == "503" else "ExpiredToken"
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            return self.answer(int(fault), {}, error.encode())
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with closing(http.client.HTTPConnection(proxy.target)) as server:
            server.request(self.command, self.path, body or None, headers)
            reply = server.getresponse()
            data = reply.read()
        request.received_bytes = len(data)
        if fault == "lost answer":
            return self.hang_up()
        headers = {name.title(): value for name, value in reply.getheaders()}
        if fault == "short answer" and "Etag" in headers and reply.status < 300:
            data, headers = data[: len(data) // 2], {"ETag": headers["Etag"]}
        return self.answer(reply.status, headers, data, is_cut=fault == "cut read")

    def answer(self, status, headers, data, is_cut=False):
        if self.command != "HEAD":
            headers = headers | {"Content-Length": len(data)}
        self.send_response_only(status)
        for name in headers.keys() - {"Transfer-Encoding", "Connection"}:
            self.send_header(name, headers[name])
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if is_cut else data)
        self.close_connection = is_cut

    def hang_up(self, *_):
        self.close_connection = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815


class Proxy(ThreadingHTTPServer):
    """`fault` gets each request, and returns the name of what goes wrong with it, or None."""

    request_queue_size = 256

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = server.endpoint.removeprefix("http://")
        self.s3 = S3(f"http://127.0.0.1:{self.server_port}")
        self.requests, self.fault, self.delay_s = [], lambda request: None, 0

    def handle_error(self, request, client_address):
        log.debug("a client went away", exc_info=True)


@contextmanager
def proxied(server):
    with Proxy(server) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
