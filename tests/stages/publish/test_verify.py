"""`kinsplit verify`, and the output of each format version that every release must open."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from kinsplit import InputError, Job, Report
from kinsplit.results.report import FORMAT_VERSION
from kinsplit.stages.publish import claim
from kinsplit.stages.publish.verify import verify
from tests import corpora, reference
from tests.cli.commands import kinsplit

#: Never write these again: they stand for what users have stored.
FORMATS = Path(__file__).parents[2] / "formats"
every_version = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@pytest.fixture
def output(tmp_path):
    return shutil.copytree(FORMATS / "1", tmp_path / "out [1]")


@every_version
def test_an_old_output_opens_whole(version):
    folder = FORMATS / str(version)
    success = verify(str(folder))
    report = Report.model_validate_json((folder / "report.json").read_text())
    assert (success.format_version, report.format_version) == (version, version)
    rows = Counter(reference.read_manifest(folder)["split"].to_pylist())
    assert rows == {name: size.rows for name, size in report.sizes.items()}
    assert len(pq.read_table(folder / "links")) == rows.total() - report.groups.count


@every_version
def test_an_old_output_is_still_its_jobs(version):
    folder = FORMATS / str(version)
    held = claim.read(claim.Claim, f"{folder}/_CLAIM")
    job = Job(**held.settings, output=folder)
    _, report = claim.inspect(str(folder), claim.new_claim(job, held.listing))
    assert report.fingerprint == held.fingerprint


@every_version
def test_an_old_output_is_continued(split, tmp_path, version):
    folder = FORMATS / str(version)
    old = Report.model_validate_json((folder / "report.json").read_text())
    settings = {name: old.settings[name] for name in ("label", "group_by", "time")}
    corpus = corpora.messy(tmp_path / "corpus", 0, rows=300)
    new = split(corpus, previous=folder, max_excluded_share=1, **settings).check()
    assert new.report.sizes == old.sizes
    assert reference.rows_by_id(new.output).equals(reference.rows_by_id(folder))


def fields(value, name=""):
    if not isinstance(value, dict):
        return {name}
    return {field for key, part in value.items() for field in fields(part, f"{name}.{key}")}


def test_a_new_output_has_every_column_and_field_of_the_old(split, tmp_path):
    old = json.loads((FORMATS / "1/report.json").read_text())
    settings = {name: old["settings"][name] for name in ("label", "group_by", "time")}
    new = split(corpora.messy(tmp_path / "corpus", 0, rows=300), max_excluded_share=1, **settings)
    for name in ("manifest", "links"):
        schemas = [set(pq.read_table(out / name).schema) for out in (FORMATS / "1", new.output)]
        assert schemas[0] <= schemas[1]
    assert fields(old) <= fields(json.loads((new.output / "report.json").read_text()))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


PART = "manifest/test/part-00000.parquet"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda out: flip(out / PART), f"{PART} has another checksum"),
        (lambda out: flip(out / "report.json"), "report.json has another checksum"),
        (lambda out: (out / PART).write_bytes(b""), f"{PART} has 0 bytes"),
        (lambda out: shutil.rmtree(out / "links"), "links/part-00000-000.parquet is missing"),
        (lambda out: shutil.copy(out / PART, out / "manifest/train/x.parquet"), "x.parquet is not"),
        (lambda out: (out / "_SUCCESS").unlink(), "is not finished"),
        (lambda out: (out / "_SUCCESS").write_text(""), "is damaged"),
        (lambda out: edit(out / "_SUCCESS", 'print": "', 'print": "0'), "another fingerprint"),
        (lambda out: edit(out / "_SUCCESS", 'version": 1', 'version": 99'), "Upgrade kinsplit"),
        (shutil.rmtree, "is not a split"),
    ],
)
def test_damage_is_named(output, damage, message):
    damage(output)
    with pytest.raises(InputError, match=message):
        verify(str(output))


@pytest.mark.slow
def test_the_command_checks_a_copy_in_a_bucket(s3):
    s3.fs.mkdir("copies")
    s3.fs.put(str(FORMATS / "1"), "copies/v1", recursive=True)
    s3.fs.pipe({"copies/v1/notes.txt": b"mine", "copies/v1/manifest/.DS_Store": b"?"})
    whole = kinsplit("verify", "s3://copies/v1/", *s3.flags)
    assert (whole.returncode, "is as it was written" in whole.stdout) == (0, True)
    s3.fs.rm(f"copies/v1/{PART}")
    damaged = kinsplit("verify", "s3://copies/v1", *s3.flags)
    assert (damaged.returncode, f"{PART} is missing" in damaged.stderr) == (3, True)
