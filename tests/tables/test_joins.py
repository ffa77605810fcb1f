"""Side tables, and vectors in files of their own, against dictionaries."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinsplit import InputError, OutputTakenError, SettingsError
from kinsplit.config.tuning import Tuning
from tests import corpora

SMALL = Tuning(partition_rows=150)


@pytest.mark.parametrize("budget", [(), (8000, 3)])
def test_a_join_gives_each_row_its_values_and_keeps_every_row(read, saved, budget):
    rng = np.random.default_rng(0)
    sites = np.where(rng.random(1000) < 0.5, 7, rng.integers(600, size=1000))
    listed = rng.permutation(700)[:500]
    names = {int(site): "é" * (site % 900) + str(site) for site in listed}
    folder = saved("site,name\n" + "".join(f"{s},{names[s]}\n" for s in listed[:200])).parent
    pq.write_table(
        pa.table({"Site": listed[200:], "name": [names[s] for s in listed[200:]]}),
        folder / "more.parquet",
    )
    (folder / "list").write_text("table.csv\nmore.parquet")
    metadata = saved({"id": np.arange(1000), "site": corpora.sometimes(rng, sites, 0.9)})
    found = read(metadata, SMALL, budget, join=f"@{folder}/list", join_on="site", label="name")
    assert found["id"] == list(range(1000))
    assert found["label"] == [names.get(s) for s in pq.read_table(metadata)["site"].to_pylist()]


def test_joins_and_expressions_build_on_each_other(read, saved):
    metadata = saved("id,camera\na,N1-x\nb,S2-y\nc,E3-z\n")
    sites = saved("code;region;height\nS2;south;10,5\nN1;north;9\n;none;0\n;none;0\n", "sites.csv")
    regions = saved('{"region": "north", "zone": 1}\n{"region": "south", "zone": 2}', "r.jsonl")
    found = read(
        metadata,
        derive=["site=camera[:2]", "z=zone * 10"],
        join=[sites, regions],
        join_on=["site=code", "region"],
        where="height > 10",
        label="z",
        group_by="region",
    )
    assert found == {
        "id": ["a", "b", "c"],
        "label": [10, 20, None],
        "key": ["north", "south", None],
        "kept": [False, True, False],
    }


def test_a_name_in_two_tables_must_say_which(read, saved):
    metadata, side = saved("id,label\na,old\n"), saved("id,label\na,new\n", "fixed.v2.csv")
    with pytest.raises(InputError, match=r"Write 'metadata.label' or 'fixed.label'"):
        read(metadata, join=side, join_on="id", label="label")
    for name, value in (("metadata.label", "old"), ("fixed.label", "new")):
        assert read(metadata, join=side, join_on="id", label=name)["label"] == [value]


@pytest.mark.parametrize(
    ("side", "on", "message"),
    [
        ("id,x\na,1\nz,2\nz,2\n", "id", r"value 'z' .* in both \S*, row 1, and \S*, row 2"),
        ("id,x\na.jpg,1\n", "id", "no row matches.*'a'.*'a.jpg'"),
        ("name,x\na,1\n", "id", "no column 'id'.*OURS=THEIRS"),
        ("name,x\na,1\n", "name", "'name' .* is not in the corpus"),
    ],
)
def test_a_join_that_would_multiply_rows_or_match_none_is_refused(read, saved, side, on, message):
    with pytest.raises(InputError, match=message):
        read(saved("id\na\nb\n"), join=saved(side), join_on=on, label="x")


def test_the_report_counts_what_a_join_left_over(split, tmp_path):
    corpus = corpora.write(tmp_path, site=np.arange(300) % 30)
    side = tmp_path / "metadata/sites.csv"
    side.write_text("site,region\n" + "".join(f"{n},r{n // 2}\n" for n in range(2, 35)))
    result = split(corpus, join=side, join_on="site", group_by="region")
    [joined] = result.report.inputs.joins
    assert (joined.rows, joined.matched_rows, joined.unused_rows) == (33, 280, 5)
    assert "20 rows have a value that" in result.warnings["unmatched_rows"]
    assert "skipped_files" not in result.warnings
    assert sorted(set(result["group_rows"])) == [1, 20]

    side.write_text("site,region\n0,r\n")
    with pytest.raises(OutputTakenError, match=r"sites.csv has changed"):
        split(corpus, join=side, join_on="site", group_by="region", output=result.output)


def write_vectors(folder, ids, vectors, sizes):
    folder.mkdir()
    for number, rows in enumerate(np.split(np.arange(len(ids)), sizes)):
        table = pa.table({"key": ids[rows], "emb": vectors[rows].tolist()})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=100)
    return {"embeddings": folder, "embedding_column": "emb", "embedding_id": "key"}


@pytest.mark.parametrize("tuning", [Tuning(), pytest.param(corpora.TINY, marks=pytest.mark.slow)])
def test_vectors_in_any_order_and_sharding_give_the_split_of_aligned_ones(split, tmp_path, tuning):
    rng = np.random.default_rng(0)
    vectors = corpora.with_copies(rng, 1050)
    listed = rng.permutation(np.arange(10, 1050))
    settings = write_vectors(tmp_path / "apart", listed.astype(str), vectors[listed], [5, 5, 700])
    vectors[:10] = 0
    corpus = corpora.write(tmp_path, vectors[:1000])
    result = split(corpus, tuning, **settings).check()
    assert result.manifest.equals(split(corpus, tuning).manifest)
    assert np.flatnonzero(result["reason"] == "bad_embedding").tolist() == list(range(10))
    assert result.report.inputs.unused_vectors == 50


@pytest.mark.parametrize(
    ("ids", "settings", "error", "message"),
    [
        ([0, 1, 0], {}, InputError, "--embeddings: the value '0' .* is in both"),
        (["00", "01", "02"], {}, InputError, "no row matches"),
        ([0, 1, 2], {"embedding_id": None}, InputError, "no column 'id'.*--embedding-id"),
        ([0, 1, 2], {"embedding_id": None, "positional_ids": True}, SettingsError, "joined on"),
        ([0, 1, 2], {"embedding_id": None, "embedding_column": None}, SettingsError, "is a table"),
    ],
)
def test_vectors_that_cannot_be_joined_are_refused(split, tmp_path, ids, settings, error, message):
    apart = write_vectors(tmp_path / "apart", np.array(ids), np.eye(3), [2])
    with pytest.raises(error, match=message):
        split(corpora.write(tmp_path, np.eye(3)), **apart | settings)
