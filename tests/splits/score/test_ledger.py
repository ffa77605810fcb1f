"""How often a set may be scored, alone, at once and down a chain of splits."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import kinsplit
from kinsplit import SettingsError
from tests import corpora

SETTINGS = {"group_by": "video", "label": "label"}


def test_the_test_set_is_scored_once(split, corpus, table, guesses):
    output, one = split(corpus, **SETTINGS).output, guesses(0)

    def scored(path, **settings):
        return kinsplit.score(output, path, split="test", **settings)

    assert not scored(table(prediction=one)).biased
    again = scored(table(id=np.arange(1500)[::-1], prediction=one[::-1]))
    assert (again.biased, again.ledger.is_repeat, again.ledger.spent) == (False, True, 1)
    other = table(prediction=guesses(1))
    for arguments in ((other, {}), (table(prediction=one), {"against": other})):
        with pytest.raises(SettingsError, match=r"scored once.*--reuse-test"):
            scored(arguments[0], **arguments[1])
    assert scored(other, reuse_test=True).biased
    assert scored(other).biased
    assert not scored(table(prediction=one)).biased

    tried = [kinsplit.score(output, table(prediction=guesses(seed))) for seed in (0, 1, 1, 2)]
    assert [scored.ledger.candidates for scored in tried] == [1, 2, 2, 3]
    assert "3 candidates" in tried[-1].warnings[0].message
    assert len(list(output.with_suffix(".ledger").rglob("*.json"))) == 9


@pytest.mark.parametrize("where", ["disk", "bucket"])
def test_calls_that_meet_keep_the_budget(split, corpus, table, guesses, request, where):
    output, settings = split(corpus, **SETTINGS, test_budget=3).output, {}
    if where == "bucket":
        server = request.getfixturevalue("minio")
        server.fs.mkdir("ledgers")
        settings = {"ledger": "s3://ledgers/v1", "storage_option": server.options}

    def spent(path):
        with suppress(SettingsError):
            return kinsplit.score(output, path, split="test", **settings).ledger.spent
        return 0

    with ThreadPoolExecutor(10) as pool:
        found = pool.map(spent, [table(prediction=guesses(seed)) for seed in range(10)])
    assert sorted(found) == [0] * 7 + [1, 2, 3]


def test_only_rolling_forward_starts_a_new_count(split, table, tmp_path):
    def version(number, rows, **settings):
        day, label = corpora.START + np.arange(rows) * corpora.DAY, np.arange(rows) % 2
        corpus = corpora.write(tmp_path / f"corpus{number}", day=day, label=label)
        sizes = {"test_size": 50, "validation_size": 50, "time": "day", "label": "label"}
        return split(corpus, **sizes, **settings, output=tmp_path / f"splits/v{number}").output

    one, two, three = (table(prediction=np.arange(600) // n % 2) for n in (1, 2, 3))
    first = version(1, 500, test_budget=2)
    second = version(2, 550, previous=first)
    third = version(3, 600, previous=second, roll_forward=True)
    kinsplit.score(first, one, split="test")
    moved = shutil.move(tmp_path / "splits", tmp_path / "moved")
    assert kinsplit.score(moved / second.name, one, split="test").ledger.is_repeat
    assert kinsplit.score(moved / second.name, two, split="test").ledger.spent == 2
    for output in (first, second):
        with pytest.raises(SettingsError, match="scored 2 times"):
            kinsplit.score(moved / output.name, three, split="test")
    assert kinsplit.score(moved / third.name, three, split="test").ledger.spent == 1


def test_the_count_follows_the_test_set(split, corpus, table, tmp_path):
    output, guess = split(corpus, label="age").output, corpus.column("age").astype(np.float32)
    kinsplit.score(output, table(prediction=guess), split="test")
    assert kinsplit.score(
        output, table(prediction=guess.astype(str)), split="test"
    ).ledger.is_repeat
    shutil.rmtree(output)
    split(corpus, label="age", output=output, confidence=0.96)
    (latest := tmp_path / "latest").symlink_to(output)
    copied = shutil.copytree(split(corpus, label="age", previous=latest).output, tmp_path / "a/b")
    for url in (output, latest, copied):
        with pytest.raises(SettingsError, match="scored once"):
            kinsplit.score(url, table(prediction=guess + 1), split="test")
