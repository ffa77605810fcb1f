"""DuckDB, as a calculator for batches. It sees no file and no setting of the machine."""

from collections.abc import Mapping
from functools import cache

import duckdb
import pyarrow as pa

CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "threads": 1,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "temp_directory": "",
}


@cache
def _database(zone: str, reads_files: bool) -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config=CONFIG | {"enable_external_access": reads_files})
    database.execute(f"SET GLOBAL TimeZone = {literal(zone)}; SET GLOBAL Calendar = 'gregorian'")
    return database


def cursor(zone: str = "UTC", *, reads_files: bool = False) -> duckdb.DuckDBPyConnection:
    """A connection for one thread. No SQL from a user may get one that reads files."""
    return _database(zone, reads_files).cursor()


def literal(text: str) -> str:
    """Quote text as an SQL string."""
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    """Quote a column's name for SQL."""
    return '"' + name.replace('"', '""') + '"'


def plain_identifier(name: str) -> str:
    """Quote a column's name for SQL, only if it needs quotes."""
    with cursor() as database:
        keywords = database.sql("SELECT keyword_name FROM duckdb_keywords()").fetchall()
    is_plain = name.isascii() and name.isidentifier() and (name.lower(),) not in keywords
    return name if is_plain else identifier(name)


def evaluate(expression: str, columns: Mapping[str, pa.Array], zone: str = "UTC") -> pa.Array:
    """Return the expression's value for each row of the columns, or raise `duckdb.Error`."""
    with cursor(zone) as database:
        table = database.from_arrow(pa.table(dict(columns))).project(expression).to_arrow_table()
    return table.column(0).combine_chunks()


def cause(error: Exception) -> str:
    """The first line of DuckDB's message, without the kind of error."""
    return str(error).partition("\n")[0].split("Error: ", 1)[-1][:300].rstrip(".")
