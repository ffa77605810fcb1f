"""Declaring the JSON arrays in stored files, so that no class's field order is a file format."""

from typing import Annotated, Any

from pydantic import GetPydanticSchema, PlainSerializer, PlainValidator, TypeAdapter


def as_array(kind: type, /, **fields: Any) -> GetPydanticSchema:
    """An annotation that stores a `kind` as an array of these fields, with these types, in order.

    For example, `Annotated[Point, as_array(Point, x=int, y=int)]` is stored as `[1, 2]`. An
    earlier format's array may lack the last fields, if `kind` has defaults for them.
    """
    types: Any = tuple.__class_getitem__(tuple(fields.values()))
    array: TypeAdapter[Any] = TypeAdapter(types)

    def load(value: object) -> object:
        if isinstance(value, kind):
            return value
        if isinstance(value, list):
            lacking = [*fields][len(value) :]
            defaults = getattr(kind, "_field_defaults", {})
            value = [*value, *(defaults[name] for name in lacking if name in defaults)]
        return kind(**dict(zip(fields, array.validate_python(value), strict=True)))

    def dump(value: object) -> object:
        return array.dump_python(tuple(getattr(value, name) for name in fields), mode="json")

    stored = Annotated[Any, PlainValidator(load), PlainSerializer(dump)]
    return GetPydanticSchema(lambda _, handler: handler(stored))
