"""An old split on a corpus from which rows were taken down, and whose shards were cut anew."""

import shutil

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import kinsplit
from kinsplit import InputError
from kinsplit.config.tuning import Tuning
from kinsplit.splits import source
from tests import corpora

ROWS = 900
VECTORS = corpora.unrelated(np.random.default_rng(0), ROWS, 32)
LABELS = np.random.default_rng(1).integers(2, size=ROWS)
SIZES = {"test_size": 100, "validation_size": 0, "label": "label"}


def write(folder, rows, shards=3):
    shutil.rmtree(folder, ignore_errors=True)
    columns = {"id": [f"img{row}" for row in rows], "size": rows * 2, "label": LABELS[rows]}
    return corpora.write(folder, VECTORS[rows], shards, **columns)


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(source, "Tuning", lambda: Tuning(partition_rows=130))


@pytest.mark.parametrize("has_vault", [False, True])
@pytest.mark.slow
def test_rows_are_found_by_id_and_those_that_are_gone_are_counted(split, tmp_path, has_vault):
    folder, vault = tmp_path / "corpus", tmp_path / "vault" if has_vault else None
    made = split(write(folder, np.arange(ROWS)), Tuning(partition_rows=200), vault=vault, **SIZES)
    left = np.random.default_rng(0).permutation(ROWS)[:700]
    write(folder, left, shards=7)
    expected = {n: np.intersect1d(np.flatnonzero(made.rows(n)), left) for n in ("train", "test")}
    gone = {name: made.rows(name).sum() - len(rows) for name, rows in expected.items()}

    opened = kinsplit.open(made.output)
    for name, rows in expected.items():
        table = opened.dataset(name, "size").to_table()
        assert sorted(table["size"].to_pylist()) == (2 * rows).tolist()
        assert table["id"].to_pylist() == [f"img{size // 2}" for size in table["size"].to_pylist()]
        assert opened.dataframe(name, "size")["size"].sum().compute() == 2 * rows.sum()
        if name == "test" and has_vault:
            assert table["shard"].null_count == table["row"].null_count == len(table)
        else:
            shard = [int(shard[5]) for shard in table["shard"].to_pylist()]
            assert np.array_equal(left[100 * np.array(shard) + table["row"]] * 2, table["size"])
    assert opened.gone_rows == gone

    exported = kinsplit.export(made.output, tmp_path / "rows.csv", columns="size")
    assert (exported.gone_rows, sum(exported.rows.values())) == (gone, 700)
    assert len(pyarrow.csv.read_csv(tmp_path / "rows.csv")) == 700
    kinsplit.export(made.output, tmp_path / "lists", format="webdataset", key="size")
    listed = (tmp_path / "lists/train/part-6.txt").read_text().split()
    assert {*map(int, listed)} == {*2 * np.intersect1d(left[600:], expected["train"])}

    kinsplit.export(made.output, tmp_path / "ids", format="webdataset")
    listed = (tmp_path / "ids/train/part-6.txt").read_text().split()
    assert {*listed} == {f"img{row}" for row in np.intersect1d(left[600:], expected["train"])}
    named = kinsplit.open(made.output, metadata=folder / "metadata")
    assert named.dataset("test").count_rows() == len(expected["test"])
    assert opened.dataset("test").count_rows() == 100

    stats, train = kinsplit.stats(made.output, columns="size", pca=2), expected["train"]
    assert (stats.rows, stats.gone_rows) == (len(train), gone["train"])
    assert stats.columns["size"].mean == pytest.approx(2 * train.mean())
    assert stats.classes["1"].count == LABELS[train].sum()
    assert np.allclose(stats.pca.mean, VECTORS[train].mean(axis=0), atol=1e-6)


def test_a_set_may_be_gone_but_not_the_corpus(split, tmp_path):
    made = split(write(folder := tmp_path / "corpus", np.arange(300)), **SIZES)
    write(folder, np.flatnonzero(made.rows("train")))
    opened = kinsplit.open(made.output)
    assert len(opened.dataframe("test", "size")) == opened.dataset("test", "size").count_rows() == 0
    assert kinsplit.export(made.output, tmp_path / "csv", columns="size").rows == {"train": 200}
    (path := tmp_path / "p.csv").write_text(
        "id,prediction\n" + "".join(f"img{n},0\n" for n in range(300))
    )
    with pytest.raises(InputError, match="100 of the 100 rows have left the corpus"):
        kinsplit.score(made.output, path, split="test", cluster_by="size")
    write(folder, np.arange(300, 600))
    with pytest.raises(InputError, match="has none of the ids"):
        opened.dataset("test", "size")
    shutil.rmtree(folder)
    assert kinsplit.export(made.output, tmp_path / "lists", format="webdataset").rows["test"] == 100


def test_the_size_of_a_columns_offsets_is_no_change_of_type(split, tmp_path):
    names = pa.array([f"img{row}" for row in range(300)])
    made = split(corpora.write(tmp_path, name=names), derive="loud=upper(name)")
    corpora.write(tmp_path, name=names.cast(pa.large_string()))
    assert (
        kinsplit.open(made.output).dataset("test", "loud").to_table()["loud"][0].as_py().isupper()
    )


def test_positional_ids_outlast_a_removed_shard_but_no_changed_one(split, tmp_path):
    made = split(write(folder := tmp_path / "corpus", np.arange(300)), positional_ids=True, **SIZES)
    (folder / "metadata/part-1.parquet").unlink()
    kinsplit.export(made.output, tmp_path / "rows.csv", columns="size")
    sizes = pyarrow.csv.read_csv(tmp_path / "rows.csv")["size"].to_numpy()
    assert sorted(sizes // 2) == [*range(100), *range(200, 300)]
    write(folder, np.arange(1, 300))
    with pytest.raises(InputError, match="--positional-ids its rows cannot be recognised"):
        kinsplit.export(made.output, tmp_path / "again.csv", columns="size")
