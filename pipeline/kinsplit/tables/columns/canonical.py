"""The canonical form of a key's value, in which all spellings of it are equal.

Outputs remember trained values by the hash of this form, so a change to it needs a new `KeyForm`.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.core.arrays import first_equal, numbered
from kinsplit.tables.columns import values

#: What a message says of spellings with one canonical form.
DIFFERENCES = "letter case, white space, Unicode form or the spelling of a number"

#: White space, controls, and the characters that Unicode says to ignore by default.
_INVISIBLE = (
    r"[\pZ\p{Cc}\p{Cf}\x{34F}\x{115F}\x{1160}\x{17B4}\x{17B5}\x{180B}-\x{180F}"
    r"\x{FE00}-\x{FE0F}\x{E0100}-\x{E01EF}]+"
)
#: An integer with more zeros than this at its end is written with an exponent.
_MAX_ZEROS = 64
_PLAIN_INTEGER = rf"^[1-9]\d{{0,{_MAX_ZEROS}}}$"
_THOUSANDS = r"^[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
_NUMBER = r"^[-+]?(\d+(\.\d*|,\d+)?|\.\d+)(e[-+]?\d{1,3})?$"
_NUMBER_PARTS = r"^(?:\+|(?P<sign>-?))(?P<whole>\d*)[.,]?(?P<fraction>\d*)e?\+?(?P<power>-?\d*)$"


def canonical(spellings: pa.Array) -> pa.Array:
    """Each spelling without letter case and invisible characters, and each number in one form.

    A spelling of which nothing is left is null. Bytes that are not UTF-8 stay as they are.
    """
    text = values.as_text(spellings)
    folded = _where(pc.match_substring_regex(text, "[^!-~]"), pc.ascii_lower(text), _folded)
    is_number = pc.match_substring_regex(folded, f"{_NUMBER}|{_THOUSANDS}")
    is_number = pc.and_not(is_number, pc.match_substring_regex(folded, _PLAIN_INTEGER))
    result = pc.coalesce(_where(is_number, folded, _numbers).cast(pa.large_binary()), spellings)
    return pc.if_else(pc.equal(pc.binary_length(result), 0), None, result)


def canonical_ids(spellings: pa.Array) -> pa.Array:
    """Return the canonical form of ids. One that is all white space stays, so none is null."""
    return pc.coalesce(canonical(spellings), spellings)


def alike_pairs(spellings: pa.Array) -> np.ndarray:
    """Return the indices (first, later), as (pairs, 2), of values with one canonical form."""
    first = first_equal(numbered(canonical(spellings))[1])
    later = np.flatnonzero(first != np.arange(len(first)))
    return np.column_stack([first[later], later])


def _where(mask: pa.Array, text: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if not mask.true_count:
        return text
    return pc.replace_with_mask(text, mask.fill_null(False), change(text.filter(mask)))


def _folded(text: pa.Array) -> pa.Array:
    """Arrow has no case folding. Upper and then lower case joins the forms of sigma and of i."""
    visible = pc.replace_substring_regex(pc.utf8_normalize(text, "NFKD"), _INVISIBLE, "")
    lower = pc.utf8_lower(pc.utf8_upper(pc.utf8_normalize(visible, "NFD")))
    return pc.replace_substring(pc.replace_substring(lower, "ß", "ss"), "i\u0307", "i")


def _numbers(text: pa.Array) -> pa.Array:
    """Integers in plain digits, and others as `15e-1`. Nothing is rounded."""
    has_thousands = pc.match_substring_regex(text, _THOUSANDS)
    text = pc.if_else(has_thousands, pc.replace_substring(text, ",", ""), text)
    sign, integer, fraction, power = pc.extract_regex(text, _NUMBER_PARTS).flatten()
    padded = pc.ascii_ltrim(_concatenated(integer, fraction), "0")
    digits = pc.ascii_rtrim(padded, "0")
    exponent = pc.if_else(pc.equal(power, ""), "0", power).cast(pa.int64()).to_numpy()
    exponent = exponent + _lengths(padded) - _lengths(digits) - _lengths(fraction)
    is_plain = (exponent >= 0) & (exponent <= _MAX_ZEROS)
    zeros = pc.binary_repeat(pa.scalar("0", text.type), np.where(is_plain, exponent, 0))
    ending = pc.binary_replace_slice(pa.array(exponent).cast(text.type), 0, 0, "e")
    number = _concatenated(sign, digits, pc.if_else(is_plain, zeros, ending))
    return pc.if_else(pc.equal(digits, ""), "0", number)


def _lengths(text: pa.Array) -> np.ndarray:
    return np.asarray(pc.binary_length(text))


def _concatenated(*parts: pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(*parts, pa.scalar("", parts[0].type))
