"""Users' SQL expressions: DuckDB parses and evaluates them, and this file refuses unstable ones."""

import json
import re
from collections import Counter
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import duckdb
import pyarrow as pa

from kinsplit.core.errors import SettingsError
from kinsplit.tables.columns import sql
from kinsplit.tables.columns.values import BadValueError

_MAX_CHARACTERS = 2**20
_OTHER_ROWS = {"WINDOW": "a window function", "SUBQUERY": "a subquery"}
_NO_VALUE = ("STAR", "PARAMETER", "POSITIONAL_REFERENCE", "DEFAULT")
_BUILT_IN_SCHEMAS = (["main"], ["system"], ["system", "main"], ["pg_catalog"])
_MAKING_TEXT = ("varchar", "text", "string", "||", "concat", "concat_ws")
_ORDERING = re.compile(r"^COMPARE_.*(THAN|BETWEEN)|^(least|greatest)$", re.IGNORECASE)
#: What reads the clock or the session, beyond the functions that DuckDB marks. Some need no ().
_AMBIENT = re.compile(
    r"current_(date|time|timestamp|user|role|catalog|schemas?|setting)|localtime(stamp)?"
    r"|session_user|version|getvariable|in_search_path"
)


@cache
def _functions() -> dict[str, bool]:
    """The functions that take one row to one value, and whether each always gives the same."""
    query = """
        SELECT function_name, coalesce(string_agg(macro_definition, ' '), ''), bool_or(
            stability = 'VOLATILE' OR stability = 'CONSISTENT_WITHIN_QUERY' AND parameters = []
        )
        FROM duckdb_functions()
        WHERE function_type IN ('scalar', 'macro') AND schema_name = 'main'
        GROUP BY ALL
    """
    with sql.cursor() as cursor:
        rows = cursor.sql(query).fetchall()
    uses = {name: set(re.findall(r"\w+", body.lower())) | {name} for name, body, _ in rows}
    unstable = {name for name, _, is_marked in rows if is_marked}
    unstable |= {word for words in uses.values() for word in words if _AMBIENT.fullmatch(word)}
    while more := {name for name, words in uses.items() if words & unstable} - unstable:
        unstable |= more
    return {name: name not in unstable for name in uses}


def _enclosed(expression: str) -> str:
    return f"({expression}\n)"


@lru_cache
def _nodes(what: str, expression: str) -> tuple[dict[str, Any], ...]:
    """Every node of the expression's tree. Callers share them, and must not change them."""
    nodes: list[dict[str, Any]] = []

    def collect(node: dict[str, Any]) -> dict[str, Any]:
        if "class" in node:
            nodes.append(node)
        return node

    if len(expression) > _MAX_CHARACTERS:
        raise SettingsError(f"{what} is over {_MAX_CHARACTERS:,} characters long. Use --join.")
    try:
        duckdb.SQLExpression(expression)
        query = pa.array([f"SELECT {_enclosed(expression)}"])
        tree = sql.evaluate("json_serialize_sql(v)::VARCHAR", {"v": query})[0].as_py()
        parsed = json.loads(tree, object_hook=collect)
    except duckdb.Error as error:
        raise SettingsError(f"{what} is not one SQL expression: {sql.cause(error)}.") from None
    except RecursionError:
        raise SettingsError(f"{what} is nested too deeply. Derive it in steps.") from None
    if parsed["error"]:
        raise SettingsError(f"{what} is not one SQL expression: {parsed['error_message']}.")
    return tuple(nodes)


def _column_path(node: dict[str, Any]) -> list[str]:
    """The column that a node names, and then its fields. In `a.b.lower()`, a function does."""
    if node["class"] != "FUNCTION":
        return list(node.get("column_names", []))
    path: list[str] = node["qualified_name"]["path"][:-1]
    return [] if path in _BUILT_IN_SCHEMAS else path


def _unstable_part(node: dict[str, Any]) -> str | None:
    name = str(node.get("function_name", "")).lower()
    if node["class"] == "COLUMN_REF":
        word = node["column_names"][0].lower()
        return word if "_" in word and _AMBIENT.fullmatch(word) else None
    if name == "age" and len(node["arguments"]) == 1:
        return "age()"
    return None if _functions().get(name, True) else f"{name}()"


def check(what: str, expression: str) -> list[str]:
    """Return the columns that the expression reads.

    Raises `SettingsError` unless it is one expression whose value depends on its row alone.
    """
    nodes = _nodes(what, expression)
    for node in nodes:
        kind, name = node["class"], str(node.get("function_name", "")).lower()
        if part := _OTHER_ROWS.get(kind) or _unstable_part(node):
            raise SettingsError(
                f"{what}: {part} depends on other rows, on chance or on the clock, so the split "
                "could not be repeated. Use only the row, as in md5(id::varchar) for a sample."
            )
        if kind in _NO_VALUE:
            raise SettingsError(f"{what}: name each column, without *, ? or a position.")
        if kind == "FUNCTION" and name not in _functions():
            raise SettingsError(
                f"{what}: {name}() is not one of DuckDB's scalar functions. Aggregates and unnest "
                "would depend on the batch."
            )
    lambdas = (node for node in nodes if node["class"] == "LAMBDA")
    heads = [node["lhs"] for node in lambdas if node["syntax_type"] != "SINGLE_ARROW"]
    parts = heads + [item["expression"] for head in heads for item in head.get("arguments", [])]
    bound = {node["column_names"][0].lower() for node in parts if "column_names" in node}
    used = (path[0] for path in map(_column_path, nodes) if path)
    return list({name.lower(): name for name in used if name.lower() not in bound}.values())


def fields_used(what: str, expression: str, column: str) -> list[str]:
    """Return the fields that the expression takes of a column, or none if it uses the whole."""
    paths = map(_column_path, _nodes(what, expression))
    fields = [path[1:2] for path in paths if path and path[0].lower() == column.lower()]
    return [name for [name] in fields] if all(fields) else []


def _operands(node: dict[str, Any]) -> list[str]:
    """The columns that a node takes as they are."""
    parts = [node.get(key) for key in ("child", "left", "right", "input", "lower", "upper")]
    parts += [argument["expression"] for argument in node.get("arguments", [])]
    paths = (part.get("column_names", []) for part in parts if part)
    return [path[0].lower() for path in paths if len(path) == 1]


def wanted_as_text(what: str, expression: str) -> set[str]:
    """The columns that are only cast to text or concatenated, in lower case."""
    uses: Counter[str] = Counter()
    for node in _nodes(what, expression):
        if node["class"] == "COLUMN_REF":
            uses[node["column_names"][0].lower()] += 1
        name = node.get("function_name") or node.get("type_expr", {}).get("type_name", "")
        if name.lower() in _MAKING_TEXT:
            uses.subtract(_operands(node))
    return {name for name, others in uses.items() if not others}


def ordered_together(what: str, expression: str) -> set[str]:
    """The columns that are ordered against another column, in lower case."""
    nodes = _nodes(what, expression)
    orders = (node for node in nodes if _ORDERING.search(node.get("function_name") or node["type"]))
    return {name for names in map(_operands, orders) if len(names) > 1 for name in names}


def _evaluate(expression: str, columns: Mapping[str, pa.Array], rows: int, zone: str) -> pa.Array:
    # DuckDB needs a column to count the rows by.
    return sql.evaluate(expression, columns or {"": pa.nulls(rows, pa.int8())}, zone)


def result_type(expression: str, types: Mapping[str, pa.DataType], zone: str) -> pa.DataType:
    """Return the expression's type for such columns, or raise `duckdb.Error` if they misfit."""
    empty = {name: pa.nulls(0, kind) for name, kind in types.items()}
    return _evaluate(_enclosed(expression), empty, 0, zone).type


def evaluate(
    expression: str, columns: Mapping[str, pa.Array], needed: pa.Array, zone: str
) -> pa.Array:
    """Return each row's value. A failure gives null, or `BadValueError` in a `needed` row."""
    rows, enclosed = len(needed), _enclosed(expression)

    def failure(count: int) -> duckdb.Error | None:
        mask = needed[:count]
        head = {name: values[:count].filter(mask) for name, values in columns.items()}
        try:
            _evaluate(enclosed, head, mask.true_count, zone)
        except duckdb.Error as error:
            return error
        return None

    try:
        return _evaluate(enclosed, columns, rows, zone)
    except duckdb.Error as error:
        last: duckdb.Error = error
    if not failure(rows):
        try:
            return _evaluate(f"try({enclosed})", columns, rows, zone)
        except duckdb.Error as error:
            raise BadValueError(0, f"{sql.cause(error)}, here or soon after") from None
    good, bad = 0, rows
    while bad - good > 1:
        middle = (good + bad) // 2
        found = failure(middle)
        good, bad, last = (good, middle, found) if found else (middle, bad, last)
    raise BadValueError(good, sql.cause(failure(bad) or last))
