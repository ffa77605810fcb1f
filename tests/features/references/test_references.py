"""References, against brute force."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinsplit import InputError, Job, SettingsError
from kinsplit.config.tuning import Tuning
from kinsplit.stages.publish.verify import verify
from kinsplit.stages.seal import seal_cost
from tests import corpora, reference

ROWS = 600


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    rng = np.random.default_rng(4)
    return corpora.write(
        tmp_path_factory.mktemp("corpus"),
        corpora.with_copies(rng, ROWS),
        album=corpora.sometimes(rng, rng.integers(60, size=ROWS), 0.2),
        site=["giant" if n < 150 else None for n in range(ROWS)],
        path=[f"v{n // 2}/{n}.jpg" if n % 50 < 2 else None for n in range(ROWS)],
    )


def kept_out(result, matched):
    """The matched rows, and the rest of their groups unless those are giants."""
    small = result["group_rows"] <= result.report.groups.max_group_rows
    return matched | (np.isin(result["group"], result["group"][matched]) & small)


def matches(result, name):
    table = pq.read_table(result.output / "matches")
    return [row for row in table.sort_by("id").to_pylist() if row["reference"].endswith(name)]


@pytest.mark.parametrize("tuning", [None, Tuning(partition_rows=250, task_bytes=16_000, fan_out=3)])
def test_every_row_that_pairs_with_a_reference_is_excluded(split, corpus, tmp_path, tuning):
    rng = np.random.default_rng(0)
    # On both sides of the threshold, by less than float32 can tell.
    near = corpora.turned(rng, corpus.vectors[::12], 0.9 + rng.choice([-1e-9, 1e-9], ROWS // 12))
    (tmp_path / "near").mkdir()
    np.save(tmp_path / "near/part-0.npy", near[:20])
    np.savez_compressed(tmp_path / "packed.npz", near[:5].astype(np.float16))
    np.save(tmp_path / "near/part-1.npy", np.concatenate([near[20:], near[:1] * np.nan]))
    copies = corpus.vectors[[5, 300, 301]]
    pq.write_table(pa.table({"name": list("abc"), "x": copies.tolist()}), tmp_path / "t.parquet")
    given = {"near": near, "packed.npz": near[:5].astype(np.float16), "t.parquet": copies}
    urls = [tmp_path / name for name in given]
    result = split(corpus, tuning, reference_embeddings=urls, group_by=["site"]).check()

    matched = np.zeros(ROWS, bool)
    for (name, vectors), told in zip(given.items(), result.report.references, strict=True):
        cosines = reference.cosines(corpus.vectors, vectors)
        rows = np.flatnonzero(cosines.max(axis=1) >= 0.9 - 1e-12)
        matched[rows] = True
        listed = matches(result, name)
        assert [match["id"] for match in listed] == rows.tolist()
        assert told.matched_rows == len(rows) > 0
        theirs = [m["reference_row"] + 20 * (m["reference_shard"] == "part-1.npy") for m in listed]
        assert theirs == cosines[rows].argmax(axis=1).tolist()
        assert np.allclose([match["similarity"] for match in listed], cosines[rows].max(axis=1))
    assert np.array_equal(result["reason"] == "reference", kept_out(result, matched))
    assert matched[:150].any()
    assert result.rows("train")[:150].any()
    assert "1 vectors are missing" in result.warnings["partial_reference"]
    verify(str(result.output))


def test_every_row_with_a_value_of_a_reference_is_excluded(split, corpus, tmp_path):
    (tmp_path / "a.csv").write_text("Album,path\r\n7.0,\r\n12,v25/other.jpg\r\n,\r\n7,\r\n")
    pq.write_table(
        pa.table({"video": ["v50"], "album": [None], "site": ["giant"]}), tmp_path / "b.parquet"
    )
    result = split(
        corpus,
        reference_metadata=[tmp_path / "a.csv", tmp_path / "b.parquet"],
        derive=["video=split_part(path, '/', 1)"],
        group_by=["album", "video", "site"],
        max_excluded_share=1,
    )
    albums, rows = corpus.column("album"), np.arange(ROWS)
    first, second = np.isin(albums, [7, 12]) | (rows // 2 == 25), (rows // 2 == 50) | (rows < 150)
    assert [r.matched_rows for r in result.report.references] == [first.sum(), second.sum()]
    assert np.array_equal(result["reason"] == "reference", kept_out(result, first | second))
    listed = {m["id"]: (m["key"], m["reference_row"]) for m in matches(result, "a.csv")}
    assert listed[int(np.flatnonzero(albums == 7)[0])] == ("album", 0)
    assert listed[50] in {("video", 1), ("album", 0), ("album", 1)}
    assert [r.keys for r in result.report.references] == [["album", "video"], ["video", "site"]]
    assert "b.parquet has no value of 'album'" in result.warnings["partial_reference"]


def test_a_value_matches_in_any_spelling_and_in_a_list(split, corpus, tmp_path):
    pq.write_table(
        pa.table({"site": [["x", "Giant "]], "path": ["v0/0.jpg"]}), tmp_path / "a.parquet"
    )
    settings = {"reference_metadata": tmp_path / "a.parquet", "group_by": ["site", "path"]}
    assert split(corpus, **settings).report.excluded == {"reference": 150}
    assert split(corpus, **settings, exact_keys=True).report.excluded == {"reference": 1}


def test_a_new_reference_takes_rows_out_of_a_continued_split(split, corpus, tmp_path):
    first = split(corpus)
    row = np.flatnonzero(first.rows("test") & (first["group_rows"] == 1))[0]
    np.save(tmp_path / "one.npy", corpus.vectors[[row]])
    result = split(corpus, previous=first.output, reference_embeddings=tmp_path / "one.npy")
    assert np.flatnonzero(result["split"] != first["split"]).tolist() == [row]
    assert result.report.previous.changes["test"].removed == 1


def test_a_reference_that_cannot_match_is_refused(split, corpus, tmp_path):
    np.save(tmp_path / "narrow.npy", np.ones((3, 8)))
    np.save(tmp_path / "empty.npy", np.ones((0, 48)))
    pq.write_table(pa.table({"name": ["a"]}), tmp_path / "names.parquet")
    pq.write_table(pa.table({"album": [""]}), tmp_path / "blank.parquet")
    for setting, name, message in [
        ("embeddings", "narrow.npy", "8 dimensions, and the corpus of 48"),
        ("embeddings", "empty.npy", "hold no rows"),
        ("embeddings", "names.parquet", "no columns with lists of numbers"),
        ("metadata", "blank.parquet", "no value of any key"),
        ("metadata", "names.parquet", "no --group-by key .'album'.. Its columns are 'name'"),
    ]:
        with pytest.raises(InputError, match=message):
            split(corpus, group_by=["album"], **{f"reference_{setting}": tmp_path / name})
    with pytest.raises(SettingsError, match="--reference-metadata needs --group-by"):
        split(corpus, reference_metadata=tmp_path / "names.parquet")


def test_a_reference_that_is_too_dear_is_refused(corpus):
    job = Job(**corpus.settings, output="out")
    seal_cost.check_references(job, 250_000, 10**10)
    with pytest.raises(SettingsError, match=r"1.0e.14 comparisons.*--seal exact-any-cost"):
        seal_cost.check_references(job, 10**6, 10**8)
