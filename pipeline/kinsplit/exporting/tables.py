"""Exports that are tables: CSV, and Parquet for Hugging Face."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from kinsplit.errors import InputError
from kinsplit.reading import column_types, sql, values
from kinsplit.requests import Exporting

#: What a spreadsheet leaves alone: it begins with a letter, and is no truth value and no date.
_PLAIN = r"^\pL"
_CONVERTED = (
    r"(?i)^(true|false|(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)\pL*[-/., ]*\d.*)\s*$"
)
#: What a spreadsheet would run. Many ids begin with `-`, so that needs a call or an operator too.
_FORMULA = r"^\s*([=+@]\s*\S|-.*[(|!=+*^&])"
_NUMBER = r"^\s*[-+][\d.,]+([eE][-+]?\d+)?\s*$"
#: A spreadsheet keeps 15 digits.
_EXACT_BELOW = 10**15
_FILE_BYTES = 2**28


def _as_text(column: pa.ChunkedArray) -> pa.Array:
    """CSV has neither lists nor bytes."""
    own = values.plain(column.combine_chunks())
    own = own.cast(column_types.for_sql(own.type))
    if pa.types.is_nested(own.type):
        return (
            sql.evaluate("to_json(v)::VARCHAR", {"v": own}) if len(own) else pa.nulls(0, "string")
        )
    if values.is_bytes(own.type):
        return values.as_hex(own)
    return own


def _escaped(own: pa.Array, *, is_name: bool = False) -> pa.Array:
    """With an apostrophe before each value that a spreadsheet might evaluate or convert."""
    is_whole = pa.types.is_integer(own.type)
    if not (values.is_text(own.type) or is_whole or is_name):
        return own
    text = own.cast(pa.large_string())
    is_safe = pc.and_not(*(pc.match_substring_regex(text, rule) for rule in (_PLAIN, _CONVERTED)))
    if is_whole and not is_name:
        is_safe = pc.less(pc.abs(own.cast(pa.float64(), safe=False)), float(_EXACT_BELOW))
    marked = pc.binary_replace_slice(text, 0, 0, "'")
    return pc.if_else(pc.or_(is_safe, pc.equal(text, "")), text, marked)


def _refuse_formulas(what: str, cells: pa.Array) -> None:
    if not values.is_text(cells.type):
        return
    rules = (f"(?s){_FORMULA}", _NUMBER)
    is_formula = pc.and_not(*(pc.match_substring_regex(cells, rule) for rule in rules))
    for cell in cells.filter(is_formula)[:1].to_pylist():
        raise InputError(
            f"{what} has {cell[:60]!r}, which a spreadsheet would run as a formula. Pass "
            "--spreadsheet to escape such text, or --verbatim if only programs read the file."
        )


def write_csv(
    path: Path, schema: pa.Schema, tables: Iterable[pa.Table], settings: Exporting
) -> None:
    escapes = settings.spreadsheet

    def prepared(table: pa.Table) -> pa.Table:
        names, columns = table.column_names, list(map(_as_text, table.columns))
        if escapes:
            columns = [
                _escaped(c, is_name=n in ("id", "group"))
                for n, c in zip(names, columns, strict=True)
            ]
            names = _escaped(pa.array(names)).to_pylist()
        elif not settings.verbatim:
            _refuse_formulas("The header", pa.array(names))
            for name, cells in zip(names, columns, strict=True):
                _refuse_formulas(f"Column {name!r}", cells)
        return pa.table(columns, names)

    with path.open("wb") as file:
        # Excel takes a file without this mark for one in a legacy encoding.
        file.write(codecs.BOM_UTF8 * escapes)
        pyarrow.csv.write_csv(prepared(schema.empty_table()), file)
        for table in tables:
            pyarrow.csv.write_csv(
                prepared(table), file, pyarrow.csv.WriteOptions(include_header=False)
            )


def write_parquet(folder: Path, tables: Iterator[pa.Table]) -> None:
    """As `part-N.parquet`, each of a bounded size."""
    folder.mkdir(parents=True)
    for number, first in enumerate(tables):
        with pq.ParquetWriter(
            folder / f"part-{number:05}.parquet", first.schema, compression="zstd"
        ) as writer:
            writer.write_table(first)
            size = first.nbytes
            while size < _FILE_BYTES and (table := next(tables, None)) is not None:
                writer.write_table(table)
                size += table.nbytes


def dataset_card(splits: Iterable[str], statement: str) -> str:
    files = "".join(f"  - split: {name}\n    path: data/{name}/*.parquet\n" for name in splits)
    configs = f"configs:\n- config_name: default\n  data_files:\n{files}"
    return f"---\n{configs}---\n\nSplit by kinsplit.\n\n    {' '.join(statement.split())}\n"
