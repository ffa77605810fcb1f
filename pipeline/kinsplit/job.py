"""Every setting, declared once, for the flags, the job file and `Job` alike."""

import difflib
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kinsplit.errors import SettingsError

MIN_WORKER_BYTES = 512 * 2**20
_SECONDS = {"s": 1, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_BYTES = {"mb": 10**6, "gb": 10**9, "tb": 10**12, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def flag(name: str) -> str:
    """The command-line spelling of a setting."""
    return "--" + name.replace("_", "-")


def _quantity(text: str, units: Mapping[str, int], examples: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*([a-z]+)\s*", text.lower())
    if match is None or match[2] not in units:
        raise ValueError(f"give a number and a unit, such as {examples}")
    return float(match[1]) * units[match[2]]


def _duration(value: object) -> timedelta:
    if value in (0, "0"):
        return timedelta()
    if isinstance(value, timedelta) or str(value).startswith("P"):
        # A report spells its durations as ISO 8601 does.
        seconds = TypeAdapter(timedelta).validate_python(value).total_seconds()
    else:
        seconds = _quantity(str(value), _SECONDS, "90s, 30min, 12h, 7d or 2w")
    if not 0 <= seconds <= 100 * 366 * _SECONDS["d"]:
        raise ValueError("give a duration between 0 and 100 years")
    return timedelta(seconds=seconds)


def _memory(value: object) -> int:
    size = value if isinstance(value, int) else int(_quantity(str(value), _BYTES, "2GiB or 800MB"))
    if size < MIN_WORKER_BYTES:
        raise ValueError("a worker needs at least 512MiB")
    return size


def _size(value: object) -> int | float:
    text = str(value).strip()
    if re.fullmatch(r"\d{1,15}", text):
        return int(text)
    if isinstance(value, float) and 0 <= value < 1:
        return value
    if re.fullmatch(r"0?\.\d+", text):
        return float(text)
    raise ValueError("give whole rows, such as 5000, or a share below 1, such as 0.2")


def _moment(value: object) -> datetime:
    try:
        moment = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
    except ValueError:
        raise ValueError("give an ISO time, such as 2024-03-01 or 2024-03-01T12:00+02:00") from None
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _key(value: str) -> str:
    parts = [part.strip() for part in value.split("+")]
    if not all(parts):
        raise ValueError("give a column, or several joined by +, such as photographer+day")
    return "+".join(parts)


Name = Annotated[str, StringConstraints(min_length=1)]
Url = Annotated[Name, BeforeValidator(lambda v: fspath(v) if isinstance(v, PathLike) else v)]
Size = Annotated[int | float, BeforeValidator(_size)]
Moment = Annotated[datetime, BeforeValidator(_moment)]
_SEVERAL = (
    BeforeValidator(lambda value: (value,) if isinstance(value, str | PathLike) else value),
    AfterValidator(lambda values: tuple(dict.fromkeys(values))),
)
Urls = Annotated[tuple[Url, ...], *_SEVERAL]
Names = Annotated[tuple[Name, ...], *_SEVERAL]
Keys = Annotated[tuple[Annotated[str, AfterValidator(_key)], ...], *_SEVERAL]


def _about(topic: str, metavar: str, text: str, *, changes_answer: bool = True) -> Any:
    """How a setting appears in `--help`, and whether the fingerprint covers it."""
    extra: dict[str, Any] = {"topic": topic, "metavar": metavar, "changes_answer": changes_answer}
    return Field(description=text, json_schema_extra=extra)


class Job(BaseModel):
    """The settings of one split, validated once. Bad ones raise `SettingsError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    metadata: Annotated[
        Urls,
        Field(min_length=1),
        _about("Input", "URL", "Parquet shards: a file, folder or glob, at any fsspec URL."),
    ]
    embeddings: Annotated[
        Urls, _about("Input", "URL", ".npy shards, paired with the metadata by name or number.")
    ] = ()
    embedding_column: Annotated[
        Name | None, _about("Input", "COLUMN", "A list column of the metadata with the vectors.")
    ] = None
    id: Annotated[Name, _about("Input", "COLUMN", "The column of unique ids.")] = "id"
    positional_ids: Annotated[
        bool, _about("Input", "", "Use shard name and row number as the id.")
    ] = False

    threshold: Annotated[
        float | None,
        Field(gt=0, le=1),
        _about("Groups", "COSINE", "The least cosine of a pair. Required with embeddings."),
    ] = None
    group_by: Annotated[
        Keys, _about("Groups", "KEY", "A column, or several joined by +, whose values tie rows.")
    ] = ()
    search_recall: Annotated[
        float,
        Field(gt=0, le=1),
        _about("Groups", "SHARE", "The search's aim for pairs right at the threshold."),
    ] = 0.99
    seal: Annotated[
        Literal["exact", "exact-any-cost", "sample"],
        _about("Groups", "", "Which held-out rows are compared with the whole corpus."),
    ] = "exact"

    label: Annotated[
        Name | None, _about("Classes", "COLUMN", "The target column: stratified and reported.")
    ] = None
    stratify_by: Annotated[
        Names, _about("Classes", "COLUMN", "A column to balance. Default: the label.")
    ] = ()
    no_stratify: Annotated[bool, _about("Classes", "", "Balance nothing.")] = False

    expected_accuracy: Annotated[
        float, Field(gt=0, lt=1), _about("Sizes", "SHARE", "The accuracy that you expect.")
    ] = 0.9
    half_width: Annotated[
        float,
        Field(ge=1e-6, le=0.5),
        _about("Sizes", "SHARE", "The margin of error that you accept on that accuracy."),
    ] = 0.01
    confidence: Annotated[
        float, Field(ge=0.5, lt=1), _about("Sizes", "SHARE", "The confidence level of the margin.")
    ] = 0.95
    group_correlation: Annotated[
        float, Field(ge=0, le=1), _about("Sizes", "RHO", "How alike errors are within a group.")
    ] = 1.0
    test_size: Annotated[
        Size | None, _about("Sizes", "SIZE", "Rows (5000, 0) or a share (0.2), not the formula.")
    ] = None
    validation_size: Annotated[
        Size | None, _about("Sizes", "SIZE", "The same, for validation.")
    ] = None
    max_held_out_share: Annotated[
        float,
        Field(gt=0, lt=0.5),
        _about("Sizes", "SHARE", "The most that the formula takes for each set."),
    ] = 0.2
    max_group_rows: Annotated[
        int | None,
        Field(ge=1, lt=2**62),
        _about("Sizes", "N", "Larger groups stay in train. Default: 100 or the 99th percentile."),
    ] = None
    seed: Annotated[int, Field(ge=0, lt=2**63), _about("Sizes", "N", "The seed of the draw.")] = 0

    time: Annotated[
        Name | None,
        _about("Time", "COLUMN", "The capture time: train, then validation, then test."),
    ] = None
    validation_from: Annotated[
        Moment | None, _about("Time", "TIME", "The start of validation. Default: automatic.")
    ] = None
    test_from: Annotated[
        Moment | None, _about("Time", "TIME", "The start of test. Default: automatic.")
    ] = None
    gap: Annotated[
        timedelta,
        BeforeValidator(_duration),
        _about("Time", "DURATION", "Time left unused before each cutoff, such as 7d."),
    ] = timedelta()
    hold_out_old_groups: Annotated[
        bool, _about("Time", "", "Also draw groups that began earlier, losing their earlier rows.")
    ] = False
    undated: Annotated[
        Literal["exclude", "train"], _about("Time", "", "Where rows without a time go.")
    ] = "exclude"

    output: Annotated[
        Url, _about("Output", "URL", "The folder for the result.", changes_answer=False)
    ]
    work: Annotated[
        Url | None,
        _about(
            "Output",
            "URL",
            "Scratch that all workers reach. Default: OUTPUT.work",
            changes_answer=False,
        ),
    ] = None
    max_excluded_share: Annotated[
        float,
        Field(ge=0, le=1),
        _about("Output", "SHARE", "Fail if more rows are excluded.", changes_answer=False),
    ] = 0.25
    strict: Annotated[
        bool,
        _about("Output", "", "Fail where size or balance is not met.", changes_answer=False),
    ] = False
    dry_run: Annotated[
        bool,
        _about(
            "Output", "", "Check the inputs, print the plan, write nothing.", changes_answer=False
        ),
    ] = False
    # BaseModel has a method called `json`, so the attribute needs another name than the setting.
    as_json: Annotated[
        bool,
        Field(alias="json"),
        _about("Output", "", "Print the report as JSON.", changes_answer=False),
    ] = False

    scheduler: Annotated[
        Name | None,
        _about(
            "Cluster",
            "ADDRESS",
            "A running Dask scheduler. Default: DASK_SCHEDULER_ADDRESS, or a local cluster.",
            changes_answer=False,
        ),
    ] = None
    workers: Annotated[
        int | None,
        Field(ge=1, le=1024),
        _about("Cluster", "N", "Local workers. Default: fits the machine.", changes_answer=False),
    ] = None
    worker_memory: Annotated[
        Annotated[int, BeforeValidator(_memory)] | None,
        _about(
            "Cluster", "BYTES", "Memory of each local worker, such as 2GiB.", changes_answer=False
        ),
    ] = None

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise SettingsError("\n".join(map(_explain, error.errors()))) from None

    @property
    def has_vectors(self) -> bool:
        return bool(self.embeddings or self.embedding_column)

    @property
    def balanced_columns(self) -> tuple[str, ...]:
        """The columns whose shares the held-out sets must keep."""
        if self.no_stratify:
            return ()
        return self.stratify_by or ((self.label,) if self.label else ())

    @property
    def class_columns(self) -> tuple[str, ...]:
        """The columns whose classes are counted: the balanced ones, then the label."""
        return tuple(dict.fromkeys([*self.balanced_columns, *filter(None, [self.label])]))

    def answer_settings(self) -> dict[str, Any]:
        """The settings that change the manifests, as JSON values."""
        names = {name for name in Job.model_fields if describe(name)["changes_answer"]}
        settings = self.model_dump(mode="json", include=names)
        if self.seal == "exact-any-cost":
            settings["seal"] = "exact"
        return settings

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_true_as_a_number(cls, value: object, info: ValidationInfo) -> object:
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("give a value, not true or false")
        return value

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        for first, second in (
            ("embeddings", "embedding_column"),
            ("stratify_by", "no_stratify"),
            ("scheduler", "workers"),
            ("scheduler", "worker_memory"),
            ("id", "positional_ids"),
        ):
            if self._is_set(first) and self._is_set(second):
                raise ValueError(f"{flag(first)} and {flag(second)} conflict. Leave one out.")
        if self.has_vectors and self.threshold is None:
            raise ValueError(
                "--threshold is required with embeddings: the least cosine at which two images "
                "are near-duplicates. It depends on the embedding model; 0.9 suits DINOv2."
            )
        for name in ("threshold", "search_recall"):
            if self._is_set(name) and not self.has_vectors:
                raise ValueError(f"{flag(name)} needs --embeddings or --embedding-column.")
        for name in ("validation_from", "test_from", "gap", "hold_out_old_groups", "undated"):
            if self._is_set(name) and not self.time:
                raise ValueError(f"{flag(name)} needs --time, the column of capture times.")
        for name in ("validation", "test"):
            if self._is_set(f"{name}_from") and getattr(self, f"{name}_size") == 0:
                raise ValueError(f"--{name}-from conflicts with --{name}-size 0. Leave one out.")
        if self.validation_from and self.test_from:  # noqa: SIM102
            if self.test_from - self.validation_from <= self.gap:
                raise ValueError("--test-from must be later than --validation-from plus --gap.")
        if sum(s for s in (self.test_size, self.validation_size) if isinstance(s, float)) >= 1:
            raise ValueError("--test-size and --validation-size leave nothing to train. Lower one.")
        return self

    def _is_set(self, name: str) -> bool:
        return bool(getattr(self, name) != Job.model_fields[name].default)


def describe(name: str) -> dict[str, Any]:
    """A setting's topic, metavar and whether it changes the answer."""
    extra = Job.model_fields[name].json_schema_extra
    assert isinstance(extra, dict)
    return extra


def did_you_mean(word: str, known: list[str]) -> str:
    """A sentence with the nearest of `known`, with a leading space, or nothing."""
    folded = {name.strip().lower(): name for name in known}
    near = difflib.get_close_matches(word.strip().lower(), folded, n=3)
    return f" Did you mean {' or '.join(repr(folded[name]) for name in near)}?" if near else ""


def _explain(problem: Mapping[str, Any]) -> str:
    message = str(problem["msg"]).removeprefix("Value error, ")
    if not problem["loc"]:
        return message
    name = str(problem["loc"][0])
    if problem["type"] == "missing":
        return f"{flag(name)} is required. {Job.model_fields[name].description}"
    if problem["type"] == "extra_forbidden":
        known = [field.alias or key for key, field in Job.model_fields.items()]
        return f"{name!r} is not a setting.{did_you_mean(name, known)}"
    return f"{flag(name)} {problem['input']!r}: {message[0].lower()}{message[1:]}."
