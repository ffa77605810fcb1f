"""Jobs that cannot continue a split, and say so before they write anything."""

import os

import numpy as np
import pyarrow as pa
import pytest

from kinsplit import InputError, Job, OutputTakenError, SettingsError
from kinsplit.pipelines.series_runs import run_job
from tests import corpora

ROWS = 120


def write(folder, width=16, **columns):
    vectors = corpora.unrelated(np.random.default_rng(0), ROWS, width)
    taken = corpora.START + np.arange(ROWS) * corpora.DAY
    return corpora.write(folder, vectors, taken=taken, other=np.arange(ROWS), **columns)


@pytest.fixture(scope="module")
def timed(tmp_path_factory, client):
    folder = tmp_path_factory.mktemp("timed")
    corpus, settings = write(folder), {"time": "taken", "validation_size": 0}
    run_job(Job(**corpus.settings | settings, output=folder / "first"), client)
    return corpus, settings | {"previous": folder / "first"}


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"id": "other"}, SettingsError, "was made with --id id"),
        ({"positional_ids": True}, SettingsError, "was made with --id id"),
        ({"time": None}, SettingsError, "was made with --time"),
        (
            {"embeddings": (), "threshold": None},
            InputError,
            "16 dimensions, and this corpus has no",
        ),
        ({"test_size": 0}, SettingsError, "has a test set, whose rows cannot move"),
        ({"validation_size": 10}, SettingsError, "has no validation window"),
        ({"test_from": "2024-04-25"}, SettingsError, "cutoff at 2024-04-06.*--roll-forward"),
        ({"test_from": "2024-02-01", "roll_forward": True}, SettingsError, "never go back"),
        ({"previous": "nowhere"}, InputError, "nowhere is not a split.*leave it out"),
        ({"previous": None, "roll_forward": True}, SettingsError, "needs --series or --previous"),
        ({"derive": ["id=id::varchar || '.jpg'"]}, InputError, "such as '0.jpg'.*such as '0'"),
        ({"where": ["other < 90"]}, InputError, "test set would be empty. None of its.*--where"),
    ],
)
def test_settings_that_do_not_fit(split, timed, tmp_path, changes, kind, message):
    corpus, settings = timed
    with pytest.raises(kind, match=message):
        split(corpus, **settings | changes, output=tmp_path / "next")
    assert not (tmp_path / "next").exists()


def test_another_width(split, timed, tmp_path):
    with pytest.raises(InputError, match="16 dimensions, and this corpus has 24"):
        split(write(tmp_path / "wide", 24), **timed[1])


def test_the_previous_output_is_never_written(split, timed):
    corpus, settings = timed
    with pytest.raises(SettingsError, match="--output must be a new folder"):
        split(corpus, **settings, output=settings["previous"])


def test_ids_match_across_types_and_the_previous_output_is_part_of_the_job(split, timed, tmp_path):
    corpus, settings = write(tmp_path / "text", id=[str(n) for n in range(ROWS)]), timed[1]
    result = split(corpus, **settings)
    assert result.report.previous.new_rows == 0
    assert split(corpus, **settings, output=result.output).report == result.report
    with pytest.raises(OutputTakenError, match="--previous was"):
        split(corpus, **settings | {"previous": None}, output=result.output)


def test_positional_ids_allow_new_and_removed_shards_but_no_changed_one(split, tmp_path):
    corpus = corpora.write(tmp_path / "corpus", key=np.arange(ROWS) // 2)
    shard, aside = corpus.folder / "metadata/part-1.parquet", tmp_path / "aside"
    settings = {"positional_ids": True, "group_by": ["key"]}
    first = split(corpus, **settings)
    shard.rename(aside)
    corpora.write_shard(corpus.folder, "part-9", pa.table({"key": [1000, 1001]}))
    second = split(corpus, **settings, previous=first.output)
    assert (second.report.previous.new_rows, second.report.previous.absent_rows) == (2, 40)

    aside.rename(shard)
    other = corpora.write(tmp_path / "other", key=[5000], shards=1)
    folders = [c.folder / "metadata" for c in (corpus, other)]
    with pytest.raises(InputError, match=r"is now named 'corpus/metadata/part-0.parquet'"):
        split(corpus, **settings, metadata=folders, previous=second.output)
    shard.rename(renamed := shard.with_stem("part-7"))
    with pytest.raises(InputError, match=r"now named 'part-7.parquet', and was 'part-1.parquet'"):
        split(corpus, **settings, previous=second.output)
    renamed.rename(shard)
    os.utime(shard, ns=(0, 0))
    with pytest.raises(InputError, match=r"part-1.parquet has another version"):
        split(corpus, **settings, previous=second.output)
