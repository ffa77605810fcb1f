"""A whole job from a bucket to a bucket, on an S3 server on loopback."""

import json
import os
import subprocess
import sys
import urllib.request

import pytest
import s3fs
from moto.server import ThreadedMotoServer

from tests import corpora, reference


@pytest.fixture
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    urllib.request.urlopen(urllib.request.Request(f"{url}/photos", method="PUT")).close()
    yield url
    server.stop()


def test_a_bucket_gives_the_same_split_as_a_disk(split, tmp_path, endpoint):
    corpus = corpora.messy(tmp_path / "corpus", 0)
    bucket = s3fs.S3FileSystem(key="k", secret="s", endpoint_url=endpoint, use_listings_cache=False)
    bucket.put(str(corpus.folder), "photos/corpus", recursive=True)
    environment = os.environ | {
        "FSSPEC_S3": json.dumps({"key": "k", "secret": "s", "endpoint_url": endpoint}),
    }
    command = [
        *(sys.executable, "-m", "kinsplit", "run", "--workers", "1", "--output", "s3://photos/out"),
        *("--metadata", "s3://photos/corpus/metadata/*.parquet", "--group-by", "album"),
        *("--embeddings", "s3://photos/corpus/embeddings", "--threshold", "0.9"),
    ]
    for extra, code in (([], 0), (["--seed", "1"], 5)):
        done = subprocess.run([*command, *extra], env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stderr
    assert bucket.ls("photos") == ["photos/corpus", "photos/out"]
    bucket.get("photos/out", str(tmp_path / "fetched"), recursive=True)
    expected = split(corpus, group_by="album").check()
    assert reference.rows_by_id(tmp_path / "fetched").equals(reference.rows_by_id(expected.output))
