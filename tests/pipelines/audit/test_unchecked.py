"""An audit does not pass what it could not check."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kinsplit import InputError, SettingsError
from kinsplit.stages.seal import seal_cost
from tests import corpora
from tests.pipelines.audit.audits import audit

ROW = np.arange(500)
SETS = np.where(ROW < 400, "train", "test")


def test_a_twentieth_of_a_set_may_have_no_signal(client, tmp_path):
    columns = {f"k{n}": pa.array(ROW, mask=500 - n <= ROW) for n in (5, 6)}
    columns["only_test"] = pa.array(ROW, mask=ROW < 400)
    corpus = corpora.write(tmp_path, set=SETS, leaky=pa.array(ROW % 400, mask=ROW > 400), **columns)
    report = audit(client, corpus, group_by="k5")
    assert (report.passed, report.coverage["test"].unchecked) == (True, 5)
    assert "5 of them have no usable vector, key's value or known pair" in report.verdict
    with pytest.raises(InputError, match=r"of the 100 test rows, 6 have no.*share 0\.07"):
        audit(client, corpus, group_by="k6")
    assert audit(client, corpus, group_by="k6", max_unchecked_share=0.07).passed
    with pytest.raises(InputError, match="of the 400 train rows, 400 have no"):
        audit(client, corpus, group_by="only_test")
    assert audit(client, corpus, group_by="leaky").leaks["test"].rows == 1


def test_any_signal_covers_a_row(client, tmp_path):
    vectors = corpora.unrelated(np.random.default_rng(0), 500)
    vectors[480:] = 0
    corpus = corpora.write(tmp_path, vectors, set=SETS, key=pa.array(ROW, mask=ROW < 490))
    pq.write_table(
        pa.table({"id_a": ROW[480:490:2], "id_b": ROW[481:490:2]}), tmp_path / "p.parquet"
    )
    with pytest.raises(InputError, match="10 have no usable vector"):
        audit(client, corpus, group_by="key")
    covered = audit(client, corpus, group_by="key", pairs=tmp_path / "p.parquet").coverage["test"]
    assert (covered.with_vector, covered.with_key, covered.unchecked) == (80, {"key": 10}, 0)


@pytest.mark.parametrize(("lost", "name"), [(ROW >= 450, "test"), (ROW < 50, "train")])
def test_unknown_ids_are_unchecked(client, tmp_path, lost, name):
    corpus, path = corpora.write(tmp_path, key=ROW), tmp_path / "sets.parquet"
    pq.write_table(pa.table({"id": ROW + 1000 * lost, "split": SETS}), path)
    with pytest.raises(InputError, match=f"{name} rows, 50 have an id that the corpus lacks"):
        audit(client, corpus, group_by="key", splits=path)
    report = audit(client, corpus, group_by="key", splits=path, max_unchecked_share=0.6)
    assert report.unknown_ids[name] == 50


def test_an_audit_of_time_alone_needs_times(client, tmp_path):
    taken = corpora.START + ROW * corpora.DAY
    corpus = corpora.write(tmp_path, set=SETS, all=taken, some=pa.array(taken, mask=ROW > 450))
    assert audit(client, corpus, time="all").passed
    with pytest.raises(InputError, match="49 have no time"):
        audit(client, corpus, time="some")


def test_the_seals_limit_counts_rows_in_no_set_that_it_would_take(client, tmp_path, monkeypatch):
    monkeypatch.setattr(seal_cost, "MAX_HELD_OUT_ROWS", 200)
    monkeypatch.setattr(seal_cost, "MAX_COMPARISONS", 1)
    vectors = corpora.unrelated(np.random.default_rng(0), 500)
    sets = np.where(ROW < 100, "train", np.where(ROW < 499, "unused", "test"))
    corpus = corpora.write(tmp_path, vectors, set=sets, key=np.minimum(ROW, 100))
    with pytest.raises(SettingsError, match="Sealing 400 rows"):
        audit(client, corpus, group_by="key")
