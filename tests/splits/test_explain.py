"""`explain`, against the corpus itself."""

from itertools import pairwise

import numpy as np
import pytest

import kinsplit
from tests import corpora, reference
from tests.cli import commands


@pytest.mark.slow
def test_each_row_has_its_reason_and_each_chain_is_real(split, tmp_path):
    corpus = corpora.messy(tmp_path / "corpus", 0)
    settings = {"group_by": "album", "label": "label", "time": "taken", "gap": "5d"}
    made = split(corpus, corpora.TINY, **settings, max_excluded_share=1)
    ids, cosines = corpus.column("id"), reference.cosines(corpus.vectors, corpus.vectors)
    at, album = {name: n for n, name in enumerate(ids)}, corpus.column("album")
    fates = [reason or name for reason, name in zip(made["reason"], made["split"], strict=True)]
    assert len(set(fates)) > 6
    for fate in set(fates):
        answer = kinsplit.explain(made.output, ids[row := fates.index(fate)])
        assert (answer.row.split, answer.row.group) == (made["split"][row], made["group"][row])
        assert fate in answer.why
        assert bool(answer.links) == (answer.row.group_rows > 1)

    first, *others = np.flatnonzero(made["group"] == made.report.groups.largest)
    lengths = []
    for other in others[:8]:
        chain = kinsplit.explain(made.output, ids[first], ids[other]).chain
        assert (chain[0].a, chain[-1].b) == (ids[first], ids[other])
        assert all(one.b == following.a for one, following in pairwise(chain))
        for link in chain:
            a, b = at[link.a], at[link.b]
            assert (
                album[a] == album[b]
                if link.key
                else link.similarity == pytest.approx(cosines[a, b], abs=1e-6)
            )
        lengths.append(len(chain))
    assert max(lengths) > 2
    stranger = np.flatnonzero(made["group"] != made["group"][first])[0]
    assert kinsplit.explain(made.output, ids[first], ids[stranger]).chain is None
    assert kinsplit.explain(made.output, ids[first], ids[first]).chain == []
    with pytest.raises(kinsplit.InputError, match=r"has the id 'nobody'. One has 'img-0-"):
        kinsplit.explain(made.output, "nobody")


def test_a_giant_a_long_chain_and_a_fixed_set(split, tmp_path):
    row = np.arange(700)
    a, b = (np.where(row < 300, (row + n) // 2, row + 1000) for n in (0, 1))
    a[-1] = a[-2]
    made = split(corpora.write(tmp_path, a=a, b=b), group_by=["a", "b"], test_where="id = 699")
    answer = kinsplit.explain(made.output, 0, 299)
    assert "giant" in answer.why
    assert (answer.chain_length, len(answer.chain), answer.chain[-1].b) == (299, 100, "299")
    answer = kinsplit.explain(made.output, 698)
    assert (answer.row.reason, answer.other.id, answer.chain[0].key) == (
        "near_held_out",
        "699",
        "a",
    )
    assert "--test-where" in kinsplit.explain(made.output, 699).why


def test_the_datas_text_stays_text_on_the_terminal(split, tmp_path):
    ids = [f"\x1b[31m[bold]{n}" for n in range(40)]
    corpus = corpora.write(tmp_path, id=ids, key=np.arange(40) // 2, label=["\x1b]0;x\x07"] * 40)
    done = commands.kinsplit(
        "explain", split(corpus, group_by="key", label="label").output, *ids[:2]
    )
    assert "same key with \\x1b[31m[bold]1" in done.stdout
    assert done.stdout.replace("\n", "").isprintable()
