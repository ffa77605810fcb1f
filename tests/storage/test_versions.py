"""A shard's version on stores that call it otherwise, or give none."""

import json
import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from kinsplit import InputError, OutputTakenError
from kinsplit.storage import access, store
from tests import corpora


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Files(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Undated(Files):
    def send_header(self, name, value):
        if name != "Last-Modified":
            super().send_header(name, value)


def test_a_web_servers_time_is_a_version(tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n")
    with serving(partial(Files, directory=tmp_path)) as url:
        file = store.stat(f"{url}/a.csv")
        assert (file.size, file.version[-3:]) == (5, "GMT")
        assert store.files_matching(f"{url}/*.csv") == [file]


def test_a_hub_files_version_is_its_blob_as_it_is_now():
    blob = {"type": "file", "path": "a.parquet", "size": 9, "oid": "first"}

    class Hub(BaseHTTPRequestHandler):
        log_message = Files.log_message

        def do_GET(self):
            body = json.dumps([blob] if "/tree/" in self.path else {"id": "a/b"}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with serving(Hub) as url:
        options = (f"endpoint={url}", "token=false")
        with access.using(access.Session(access.Access(options))):
            for blob["oid"] in ("first", "second"):
                [file] = store.files_under("hf://datasets/a/b")
                assert file.version == blob["oid"]
                blob["oid"] += " again"
                assert store.stat(file.url).version == blob["oid"]


def test_a_shard_without_a_version_is_never_taken_as_unchanged(split, tmp_path):
    def write(keys):
        rows = "".join(f"{n},{key:03}\n" for n, key in enumerate(keys))
        (tmp_path / "rows.csv").write_text(f"id,key\n{rows}")

    row = np.arange(100)
    corpus = corpora.write(tmp_path, id=row.astype(str), key=row % 50)
    with serving(partial(Undated, directory=tmp_path)) as url:
        settings = {"metadata": f"{url}/rows.csv", "group_by": "key", "keep_work": True}
        settings |= {"work": tmp_path / "work"}
        write(row // 2)
        first = split(corpus, **settings)
        write(row % 50)
        split(corpus, **settings).check()
        with pytest.raises(OutputTakenError, match=r"rows\.csv gives no version"):
            split(corpus, **settings, output=first.output)
        by_place = split(corpus, **settings, positional_ids=True)
        with pytest.raises(InputError, match=r"rows\.csv gives no version"):
            split(corpus, **settings, positional_ids=True, previous=by_place.output)
