"""`--vault`: what the output lacks, and what the vault has."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import kinsplit
from kinsplit import InputError, KinsplitError, SettingsError
from kinsplit.output import manifest, stage
from kinsplit.tuning import Tuning
from tests import corpora, reference

BLOCKS = Tuning(block_rows=600)


@pytest.mark.parametrize(
    "more", [{"time": "taken"}, {"min_per_class": 9}, {"giant_groups": "cut", "max_group_rows": 5}]
)
def test_the_vault_and_the_output_make_the_whole(split, tmp_path, more):
    corpus = corpora.messy(tmp_path / "corpus", 0)
    settings = {"group_by": "album", "label": "label", "max_excluded_share": 1} | more
    plain, hidden = (
        split(corpus, BLOCKS, **settings),
        split(corpus, BLOCKS, **settings, vault=tmp_path / "v"),
    )
    secrets = {"label", "weight"} & {*plain.manifest.column_names}
    assert hidden.manifest.drop_columns([*secrets]).equals(plain.manifest.drop_columns([*secrets]))
    vault = pq.read_table(tmp_path / "v").sort_by("id")
    is_kept = np.isin(plain["id"], vault["id"].to_numpy())
    assert vault.equals(plain.manifest.filter(is_kept).sort_by("id"))
    near = np.zeros(len(is_kept), bool)
    near[plain.edges[plain.rows("test")[plain.edges[:, 0]], 1]] = True
    must = np.isin(plain["group"], plain["group"][plain.rows("test")]) | near
    assert (must & plain.rows("excluded")).any()
    assert is_kept[must].all()
    assert not is_kept[plain.rows("train") | plain.rows("validation")].any()
    for name in secrets:
        assert hidden.manifest[name].filter(is_kept).null_count == is_kept.sum()
        assert hidden.manifest[name].filter(~is_kept).equals(plain.manifest[name].filter(~is_kept))

    guesses = tmp_path / "guesses.parquet"
    pq.write_table(pa.table({"id": plain["id"], "prediction": ["a"] * len(is_kept)}), guesses)
    with pytest.raises(SettingsError, match="in a vault"):
        kinsplit.score(hidden.output, guesses, split="test")
    with pytest.raises(InputError, match="no labels of this split"):
        kinsplit.score(hidden.output, guesses, split="test", vault=tmp_path)
    own = kinsplit.score(hidden.output, guesses, split="test", vault=tmp_path / "v")
    assert own.metrics == kinsplit.score(plain.output, guesses, split="test").metrics


def test_no_file_of_the_output_depends_on_a_hidden_label(split, tmp_path):
    rng, found = np.random.default_rng(0), []
    vectors, row = corpora.with_copies(rng, 400), np.arange(400)
    for name, hidden in (("one", ["SECRET", "secret", "a"]), ("two", ["b", "b", "SECRET"])):
        label = np.where(row < 90, np.array(hidden)[row % 3], np.where(row % 2, "a", "b"))
        corpus = corpora.write(tmp_path / name, vectors, label=label, key=row // 2)
        settings = {
            "label": "label",
            "group_by": "key",
            "test_where": "id < 90",
            "validation_size": 0,
        }
        settings |= {"stratify_by": "LABEL"}
        made = split(corpus, **settings, vault=tmp_path / name / "vault", max_excluded_share=1)
        for path in (path for path in made.output.rglob("*") if path.is_file()):
            text = (
                str(pq.read_table(path).to_pydict()).encode()
                if path.suffix == ".parquet"
                else path.read_bytes()
            )
            assert b"secret" not in text.lower()
        balance = made.report.balance["label"]
        found.append(
            (
                reference.rows_by_id(made.output),
                balance.classes,
                balance.totals,
                made.report.examples,
            )
        )
    assert found[0] == found[1]


def test_a_chain_keeps_its_vault_and_an_export_its_secret(split, tmp_path):
    corpus = corpora.write(tmp_path, kind=np.arange(200) % 2)
    settings = {"label": "kind", "derive": "twice=2 * kind", "vault": tmp_path / "metadata/vault"}
    first = split(corpus, **settings)
    assert split(corpus, **settings, previous=first.output).report.inputs.rows == 200
    with pytest.raises(SettingsError, match="would show them"):
        split(corpus, metadata=tmp_path / "metadata/part-*", label="kind", previous=first.output)
    with pytest.raises(SettingsError, match="outside --output"):
        split(corpus, label="kind", vault=tmp_path / "out/vault", output=tmp_path / "out")
    for more in (
        {"columns": "metadata.Kind"},
        {"columns": "twice"},
        {"format": "webdataset", "key": "kind"},
    ):
        with pytest.raises(SettingsError, match="that the vault hides"):
            kinsplit.export(first.output, tmp_path / "csv", **more)
    open_one = split(corpora.write(tmp_path / "other", kind=np.arange(200) % 2), label="kind")
    assert (
        "published_labels" in split(open_one.corpus, **settings, previous=open_one.output).warnings
    )


def test_the_final_check_sees_a_label_that_is_shown(split, tmp_path, monkeypatch):
    extras = manifest.Extras
    careless = SimpleNamespace(
        Extras=lambda *own: extras(own[0], False, own[2]), write_block=manifest.write_block
    )
    monkeypatch.setattr(stage, "manifest", careless)
    with pytest.raises(KinsplitError, match="final check failed"):
        split(corpora.write(tmp_path, label=np.arange(99) % 2), label="label", vault=tmp_path / "v")
