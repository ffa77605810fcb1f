"""Long ids and images: what a task holds is limited in bytes, not in rows."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import kinsplit
from kinsplit import SettingsError
from kinsplit.config.tuning import Tuning
from kinsplit.storage import shard_file
from kinsplit.tables import headers, shards
from kinsplit.tables.formats import parquet
from tests import corpora, reference

LONG = [f"{n:05}".ljust(2000, "x") for n in range(9000)]


def planned(path, **settings):
    job = {"metadata": path, "output": path.with_name("out"), "dry_run": True, "workers": 1}
    return kinsplit.run(kinsplit.Job(**job | settings)).plan


@pytest.mark.parametrize("rows", [10**4, 10**7, 10**10])
@pytest.mark.parametrize("row_bytes", [1, 100, 2000, 16_000])
def test_long_values_make_a_partition_no_larger_in_memory(rows, row_bytes):
    largest = shards.usual_partition_rows(max(rows, 10**8)) * shards.row_memory(0)
    assert (
        0 < shards.usual_partition_rows(rows, row_bytes) * shards.row_memory(row_bytes) <= largest
    )


@pytest.mark.parametrize("name", ["id", "key"])
@pytest.mark.parametrize("write", [pq.write_table, pyarrow.csv.write_csv])
def test_only_long_values_that_the_job_uses_make_more_partitions(tmp_path, write, name):
    columns = {"id": range(9000), "key": range(9000), "other": LONG}
    # A dictionary stores a repeated key once.
    columns[name] = LONG if name == "id" else LONG[:2] * 4500
    path = tmp_path / ("rows.parquet" if write is pq.write_table else "rows.csv")
    write(pa.table(columns), path)
    assert planned(path, group_by="key").blocks == 2
    assert planned(path, positional_ids=True).blocks == 1


@pytest.mark.slow
def test_a_large_row_group_of_long_ids_is_read_once(split, tmp_path, monkeypatch, steps):
    corpus = corpora.write(tmp_path, None, 1, id=LONG[:600], key=np.arange(600) // 3)
    usual = split(corpus, Tuning(partition_rows=200), group_by="key")
    assert "text" not in steps.stages
    monkeypatch.setattr(headers, "_MAX_GROUP_BYTES", 2**20)
    copied = split(corpus, Tuning(partition_rows=200), group_by="key").check()
    assert "text" in steps.stages
    assert reference.rows_by_id(copied.output).equals(reference.rows_by_id(usual.output))


@pytest.fixture
def images(tmp_path):
    rng, paths = np.random.default_rng(0), [f"{n // 2}/{n}.jpg" for n in range(400)]
    image = [{"bytes": rng.bytes(100_000), "path": path} for path in paths]
    image[7], image[8]["path"] = None, None
    pq.write_table(pa.table({"id": range(400), "image": image}), path := tmp_path / "rows.parquet")
    return path


def test_a_field_of_a_struct_is_read_without_the_images(images, monkeypatch):
    expected = []
    monkeypatch.setattr(shard_file, "expect", lambda _, ranges: expected.extend(ranges))
    [batch] = parquet.read_batches(str(images), ["Image"], 0, 400, 1000, {"image": {"path"}})
    assert sum(stop - start for start, stop in expected) < 10_000
    found = batch.columns["Image"][6:9].to_pylist()
    assert found == [{"bytes": None, "path": "3/6.jpg"}, None, {"bytes": None, "path": None}]


@pytest.mark.parametrize("expression", ["md5(image.bytes)", "md5(image['bytes']) || image.path"])
def test_pages_that_no_worker_could_hold_are_refused_by_the_plan(images, expression):
    small = {"worker_memory": "512MiB", "group_by": "key"}
    assert planned(images, derive="key=split_part(image.PATH, '/', 1)", **small).blocks == 1
    with pytest.raises(SettingsError, match="Raise --worker-memory"):
        planned(images, derive=f"key={expression}", **small)


def test_a_struct_that_is_used_in_two_ways_has_all_that_both_need(images, client, tmp_path):
    derive = ["key=split_part(image.path, '/', 1)", "size=octet_length(image.bytes)"]
    settings = {"derive": derive, "group_by": "key", "where": "size = 100000"}
    report = kinsplit.run(
        kinsplit.Job(metadata=images, output=tmp_path / "out", **settings), client
    )
    assert report.excluded == {"filtered": 1}
    assert report.groups.count == 202


def test_workers_read_the_headers_of_many_shards(split, tmp_path, steps):
    corpus = corpora.write(tmp_path, corpora.with_copies(np.random.default_rng(0), 200), 20)
    split(corpus, Tuning(driver_headers=10)).check()
    assert steps.stages[0] == "plan"


@pytest.mark.parametrize(
    "expression",
    [
        "meta.site || meta.patient.lower()",
        "concat(meta.site, META.patient.lower().trim())",
        "meta.site || meta.struct_extract('patient').lower()",
        "meta.site || lower(meta['patient'])",
        "meta.site || lower((meta).patient)",
        "meta.site || main.lower(meta.patient)",
        "meta.site || list_transform([meta], lambda m: m.patient.lower())[1]",
        "site.lower() || meta.patient.lower()",
    ],
)
def test_a_field_is_read_however_it_is_named(read, saved, expression):
    meta = [{"site": "a", "patient": "P", "other": "x"}]
    path = saved({"id": [1], "site": ["A"], "meta": meta})
    assert read(path, derive=f"k={expression}", group_by="k")["key"] == ["ap"]
