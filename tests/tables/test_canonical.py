"""Canonical forms and printed lists, against Python's own."""

import json
import unicodedata
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from kinsplit.tables.columns import lists
from kinsplit.tables.columns.canonical import canonical
from tests import reference


def binary(texts):
    return pa.array([t.encode() if isinstance(t, str) else t for t in texts], pa.large_binary())


def classes(forms):
    return reference.partition(np.array(forms, object))


def test_text_is_equal_where_pythons_case_folding_says_so():
    def folded(text):
        decomposed = unicodedata.normalize("NFKD", text).casefold()
        visible = (c for c in decomposed if unicodedata.category(c)[0] not in "ZC")
        return unicodedata.normalize("NFKD", "".join(visible))

    pieces = [
        *"aAéÉßẞsS\u03c3ςΣﬁfKKäǅ中 \t\xa0\u3000\u200b\u200f\xad\ufeff\uff41",
        "e\u0301",
        "dž",
        "ss",
    ]
    rng = np.random.default_rng(0)
    texts = ["x" + "".join(rng.choice(pieces, rng.integers(4))) for _ in range(4000)]
    assert classes(canonical(binary(texts)).to_pylist()) == classes(list(map(folded, texts)))


def test_numbers_are_equal_where_their_exact_values_are():
    rng = np.random.default_rng(0)
    parts = (
        ["", "+", "-"],
        ["", "0", "00"],
        ["0", "4", "42", "420", "9007199254740992", "9007199254740993"],
        ["", ".", ".0", ".2", ".20", ".02"],
        ["", "e1", "E+01", "e-1", "e0", "e63", "e64", "e65"],
    )
    texts = ["".join(map(rng.choice, parts)) for _ in range(4000)]
    texts += ["4" + "0" * zeros for zeros in (63, 64, 65, 66)]
    assert classes(canonical(binary(texts)).to_pylist()) == classes(list(map(Fraction, texts)))


@pytest.mark.parametrize(
    ("spellings", "form"),
    [
        (["0042", "42", "42.0", "4.2E+01", "4,2E+01", "42,0", "\uff14\uff12", " 42 "], b"42"),
        (["1,234", "1 234", "1,234.00"], b"1234"),
        (["İstanbul", "ISTANBUL", "\u0131stanbul"], b"istanbul"),
        (["\u2764\ufe0f", "\u2764"], "\u2764".encode()),
        (["", " ", "\u200b", None], None),
        (["1.2.840.10"], b"1.2.840.10"),
        (["12E45678"], b"12e45678"),
        (["P007"], b"p007"),
    ],
)
def test_the_forms_that_outputs_store(spellings, form):
    assert canonical(binary(spellings)).to_pylist() == [form] * len(spellings)


def test_bytes_that_are_no_text_change_nothing_beside_them():
    assert canonical(binary([b"\xffA ", "É"])).to_pylist() == [b"\xffA ", "e\u0301".encode()]


def parsed(texts):
    found = lists.parse(binary(texts)).to_pylist()
    return [row and [item and item.decode() for item in row] for row in found]


@pytest.mark.parametrize(
    "printed",
    [
        repr,
        json.dumps,
        lambda items: json.dumps(items, ensure_ascii=False, separators=",:"),
        lambda items: str(np.array(items, object)),
        lambda items: repr(list(np.array(items))),
    ],
)
def test_printed_lists_give_their_items(printed):
    rng, pieces = np.random.default_rng(0), [*"ab'\", []{}:\\xé\xa0\u200b\n", "None"]
    rows = [
        ["".join(rng.choice(pieces, rng.integers(1, 5))) for _ in range(rng.integers(12))]
        for _ in range(500)
    ]
    assert parsed(list(map(printed, rows))) == rows


@pytest.mark.parametrize(
    ("text", "items"),
    [
        ("[body, Ann Lee , NULL]", ["body", "Ann Lee", None]),
        ("[ 1  20\n 3]", ["1", "20", "3"]),
        ("[1. 0.]", ["1.", "0."]),
        ("[np.int64(1), np.int64(2)]", ["1", "2"]),
        ('{p0,"p 1"}', ["p0", "p 1"]),
        ("{'p0', 'p1'}", ["p0", "p1"]),
        ("['p 0' None 'p1']", ["p 0", None, "p1"]),
        ("[b'p0' b'p1']", ["p0", "p1"]),
        ('c("p0", "p1")', ["p0", "p1"]),
        ("('p0',)", ["p0"]),
        ("[48.12, 2.0]", ["[48.12, 2.0]"]),
        ("[]", []),
        (None, None),
        *((text, [text]) for text in ("p0", "(1, 2)", '{"a": 1}', "[a] b [c]", "[[1], [2]]")),
    ],
)
def test_other_lists_and_what_is_none(text, items):
    assert parsed(["x", text, "[y]"]) == [["x"], items, ["y"]]
