"""Finding data rows that a CSV parser would lose: as a header, above it, or within a quoted cell.

A cell's *shape* is its text with `a` for each word and `9` for each word with a digit. A line whose
cells have shapes that their columns have elsewhere is probably a row.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinsplit.errors import InputError
from kinsplit.reading.numerals import NO_NUMBER

#: No column is called so.
_FILE_NAME = r"://|(?i:\.(jpe?g|png|webp|gif|bmp|tiff?|dcm|heic|avi|mp4|mov)\b)"
#: A text that was quoted on purpose seldom has this many separators just where rows have them.
_SURE_SEPARATORS = 3


def _shapes(cells: pa.Array) -> pa.Array:
    numbers = pc.replace_substring_regex(pc.utf8_trim(cells, ' "'), r"[\pL\pN]*\pN[\pL\pN]*", "9")
    return pc.replace_substring_regex(numbers, r"\pL+", "a")


def _fit(cells: pa.Array, column: pa.Array) -> pa.Array:
    """Which of the cells could be values of the column."""
    is_empty = pc.match_substring_regex(cells, f"^ *{NO_NUMBER} *$")
    return pc.or_(is_empty, _resemble(cells, column))


def _resemble(cells: pa.Array, column: pa.Array) -> pa.Array:
    return pc.is_in(_shapes(cells), _shapes(column.drop_null().unique()))


def check_header(
    url: str, header: Sequence[str], columns: Sequence[pa.Array], separator: str
) -> None:
    """For a first line in which the job names no column. `columns` are the rows below it."""
    names = pa.array(header, pa.string())
    fits = all(_fit(names[n : n + 1], columns[n]).true_count for n in range(len(names)))
    if fits or pc.match_substring_regex(names, _FILE_NAME).true_count:
        raise InputError(
            f"{url} seems to have no header: {separator.join(header)[:80]!r} looks like a row, "
            "which would be lost. Add a line of names above it. If it is the header, name one of "
            "its columns, as with --id or --label."
        )


def check_titles(
    url: str, lines: Sequence[str], columns: Sequence[pa.Array], separator: str
) -> None:
    """For the lines above the header, where a sort or a join of files may have put rows."""
    split = (line.split(separator) for line in lines if any(map(str.isdigit, line)))
    rows = [cells for cells in split if len(cells) == len(columns) and any(cells[1:] or cells)]
    if not rows:
        return
    by_column = zip(zip(*rows, strict=True), columns, strict=True)
    is_row = np.all([_fit(pa.array(cells), column) for cells, column in by_column], axis=0)
    for number in np.flatnonzero(is_row)[:1]:
        raise InputError(
            f"{url}: {separator.join(rows[number])[:80]!r} looks like a row, but is above the "
            "header. Move the header to the first line."
        )


def swallowing_cell(columns: Sequence[pa.Array], width: int, separator: str) -> str | None:
    """A cell that two stray quotes have made of the rows between them, if there is one.

    It has a row's separators for each line break, and its lines begin or end as rows do.
    """
    for number, cells in enumerate(columns[:width]):
        broken = cells.filter(is_broken := pc.match_substring(cells, "\n"))
        marks = pc.count_substring(broken, separator).to_numpy()
        breaks = pc.count_substring_regex(broken, r"\n+").to_numpy()
        # Each row may end with one more separator.
        has_more = columns[width].filter(is_broken).is_valid().to_numpy(zero_copy_only=False)
        is_even = marks == breaks * (width - 1 + has_more)
        if separator != "\t" and width > 1 and is_even.any():
            last_lines = pc.replace_substring_regex(broken, r"(?s)^.*\n", "")
            is_even &= pc.count_substring(last_lines, separator).to_numpy() == number
            # In prose a space follows each separator. In rows it does only if all are padded.
            if pc.starts_with(columns[1].filter(pc.invert(is_broken)), " ").false_count:
                is_even &= pc.count_substring(broken, f"{separator} ").to_numpy() < marks
            is_even &= _have_edges_of_rows(broken, columns[:width], number, separator)
            is_even &= (marks >= _SURE_SEPARATORS) | (
                _quoted_cells(columns, separator) == is_even.sum()
            )
        for found in broken.filter(is_even)[:1].to_pylist():
            return str(found)
    return None


def _quoted_cells(columns: Sequence[pa.Array], separator: str) -> int:
    """The cells that need quotes. A writer that quotes any leaves no stray quote."""
    return sum(pc.match_substring_regex(cells, f"[\n{separator}]").true_count for cells in columns)


def _have_edges_of_rows(
    cells: pa.Array, columns: Sequence[pa.Array], number: int, separator: str
) -> np.ndarray:
    """Whether most of a cell's line breaks are followed by a row's first cell, or end its last."""
    pattern, edge = rf"(?s)^([^{separator}]*)[{separator}].*", columns[0]
    lines = pc.split_pattern_regex(cells, r"\n+")
    rows = pc.list_parent_indices(lines).to_numpy()
    is_break = np.diff(rows, prepend=-1) == 0
    if not number:
        pattern, edge = rf"(?s)^.*[{separator}]([^{separator}]+)[{separator}]?$", columns[-1]
        is_break = np.roll(is_break, -1)
    texts = lines.flatten()
    fits = _resemble(pc.replace_substring_regex(texts, pattern, r"\1"), edge)
    fits = pc.and_(fits, pc.match_substring(texts, separator)).to_numpy(zero_copy_only=False)
    enough: np.ndarray = 2 * np.bincount(rows, fits & is_break) >= np.bincount(rows, is_break)
    return enough
