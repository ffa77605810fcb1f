"""What the settings of all commands share: how they are declared, validated and explained."""

from collections.abc import Mapping
from copy import copy
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from kinsplit.errors import SettingsError
from kinsplit.names import did_you_mean
from kinsplit.storage_options import scrubbed


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")


def about(topic: str, metavar: str, text: str, *, changes_answer: bool = True) -> Any:
    """How a setting appears in `--help`, and whether the fingerprint covers it."""
    extra: dict[str, Any] = {"topic": topic, "metavar": metavar, "changes_answer": changes_answer}
    return Field(description=text, json_schema_extra=extra)


class Settings(BaseModel):
    """One command's settings, validated once. Bad ones raise `SettingsError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
    command: ClassVar[str]

    def __init__(self, /, **settings: Any) -> None:
        known = self.names()
        if unknown := [name for name in settings if name not in known]:
            raise SettingsError(
                "\n".join(
                    f"{name!r} is not a setting of `{self.command}`.{did_you_mean(name, known)}"
                    for name in unknown
                )
            )
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SettingsError("\n".join(map(self._explain, error.errors()))) from None

    @classmethod
    def names(cls) -> dict[str, str]:
        """The name of each setting that the command takes, and that of its field."""
        return {field.alias or name: name for name, field in cls.model_fields.items()}

    @classmethod
    def describe(cls, name: str) -> dict[str, Any]:
        """A setting's topic, metavar and whether it changes the answer."""
        extra = cls.model_fields[name].json_schema_extra
        assert isinstance(extra, dict)
        return extra

    def is_set(self, name: str) -> bool:
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_true_as_a_number(cls, value: object, info: ValidationInfo) -> object:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("give a value, not true or false")
        return value

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        message = str(problem["msg"]).removeprefix("Value error, ")
        if not problem["loc"]:
            return message
        name = str(problem["loc"][0])
        if problem["type"] == "missing":
            return f"{flag(name)} is required. {cls.model_fields[name].description}"
        given = "" if name == "storage_option" else f" {scrubbed(repr(problem['input']))}"
        return f"{flag(name)}{given}: {message[0].lower()}{message[1:]}."


def like(model: type[Settings], name: str) -> Any:
    """The declaration of another command's setting, for a field of the same type."""
    return copy(model.model_fields[name])


def given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without those that are empty or off. A zero stays."""
    return {n: v for n, v in settings.items() if v is not False and v not in (None, (), [])}
