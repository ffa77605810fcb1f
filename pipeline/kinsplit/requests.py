"""The settings of `size`, and of the commands that use a finished split."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from kinsplit.job import Job
from kinsplit.setting_types import Duration, Encoding, Name, Names, Size, StorageOptions, Url, Urls
from kinsplit.settings import Settings, about, like


def _with_commas(value: object) -> object:
    """`--columns a,b` is `--columns a --columns b`. A list's names stay as they are."""
    given = (value,) if isinstance(value, str) else value
    if isinstance(given, tuple) and all(isinstance(own, str) for own in given):
        return [name.strip() for own in given for name in own.split(",")]
    return value


_Columns = Annotated[Names, BeforeValidator(_with_commas)]


class Sizing(Settings):
    command: ClassVar[str] = "size"

    expected_accuracy: float = like(Job, "expected_accuracy")
    metric_sd: float | None = like(Job, "metric_sd")
    half_width: float = like(Job, "half_width")
    confidence: float = like(Job, "confidence")
    group_correlation: float = like(Job, "group_correlation")
    test_size: Annotated[
        Size | None, about("Sizes", "ROWS", "Give the half-width of so many rows instead.")
    ] = None
    group_rows: Annotated[
        float, Field(ge=1, le=1e9), about("Sizes", "M", "The rows in each group.")
    ] = 1
    as_json: bool = like(Job, "as_json")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if isinstance(self.test_size, float) or self.test_size == 0:
            raise ValueError("--test-size: give whole rows, since no corpus is read.")
        if self.test_size and self.is_set("half_width"):
            raise ValueError("--test-size and --half-width conflict: each gives the other.")
        if self.test_size and self.test_size < self.group_rows:
            raise ValueError("--test-size is less than one group of --group-rows.")
        return self


class Reading(Settings):
    """How a finished output is reached."""

    command: ClassVar[str] = "verify"

    storage_option: StorageOptions = like(Job, "storage_option")
    patience: Duration = like(Job, "patience")


class Listing(Reading):
    command = "history"

    as_json: bool = like(Job, "as_json")


class Explaining(Reading):
    command = "explain"

    vault: Annotated[
        Url | None, about("Output", "URL", "The vault, for the rows that it hides.")
    ] = None
    as_json: bool = like(Job, "as_json")


class Opening(Reading):
    """And how the corpus that it was made from is."""

    command = "open"

    metadata: Annotated[
        Urls, about("Input", "URL", "The corpus, if it has moved or lost rows.")
    ] = ()
    work: Annotated[
        Url | None, about("Cluster", "URL", "A folder for scratch. Default: a temporary one.")
    ] = None


class Scoring(Opening):
    command = "score"

    predictions: Annotated[
        Url, about("Scoring", "TABLE", "The columns id and prediction, or id and score.")
    ]
    split: Annotated[Literal["validation", "test"], about("Scoring", "", "The set to score.")] = (
        "validation"
    )
    against: Annotated[
        Url | None, about("Scoring", "TABLE", "Another model's predictions, to compare with.")
    ] = None
    cluster_by: Annotated[
        Name | None, about("Scoring", "COLUMN", "The independent units. Default: the groups.")
    ] = None
    confidence: Annotated[
        float | None,
        Field(ge=0.5, lt=1),
        about("Scoring", "SHARE", "The interval's level. Default: the split's."),
    ] = None
    vault: Annotated[Url | None, about("Scoring", "URL", "Where the test labels are.")] = None
    ledger: Annotated[
        Url | None, about("Scoring", "URL", "The record of scorings. Default: OUTPUT.ledger")
    ] = None
    reuse_test: Annotated[
        bool, about("Scoring", "", "Score the test set past its budget, marked as biased.")
    ] = False
    alike_classes: Annotated[
        Literal["same", "different"] | None,
        about(
            "Scoring", "same|different", "What classes such as Cat and cat are, if there are any."
        ),
    ] = None
    encoding: Encoding = like(Job, "encoding")
    as_json: bool = like(Job, "as_json")


class Fitting(Opening):
    command = "stats"

    embeddings: Annotated[Urls, about("Input", "URL", "The vectors, if they have moved.")] = ()
    columns: Annotated[_Columns, about("Statistics", "COLUMN", "A column of numbers.")] = ()
    pca: Annotated[
        int | None, Field(ge=1), about("Statistics", "K", "Principal components of the vectors.")
    ] = None
    with_validation: Annotated[
        bool, about("Statistics", "", "Fit on validation too, for a planned refit.")
    ] = False
    fold: Annotated[
        int | None,
        Field(ge=0),
        about("Statistics", "N", "Fit on the rows that train for this fold."),
    ] = None
    scheduler: Annotated[
        Name | None, about("Cluster", "ADDRESS", "A running Dask scheduler. Default: no cluster.")
    ] = None
    as_json: bool = like(Job, "as_json")


class Exporting(Opening):
    command = "export"

    format: Annotated[
        Literal["csv", "huggingface", "datacomp", "webdataset"],
        about("Export", "", "The consumer."),
    ] = "csv"
    columns: Annotated[
        _Columns, about("Export", "COLUMN", "A column of the corpus, for csv and huggingface.")
    ] = ()
    key: Annotated[
        Name | None,
        about("Export", "COLUMN", "DataComp's uid or WebDataset's key. Default: the id."),
    ] = None
    spreadsheet: Annotated[
        bool,
        about("Export", "", "Escape the CSV's text, so that a spreadsheet leaves it as it is."),
    ] = False
    verbatim: Annotated[
        bool, about("Export", "", "Write the CSV's text as it is, even what looks like a formula.")
    ] = False
    as_json: bool = like(Job, "as_json")

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        serves = {
            "columns": ("csv", "huggingface"),
            "key": ("datacomp", "webdataset"),
            "spreadsheet": ("csv",),
            "verbatim": ("csv",),
        }
        if self.spreadsheet and self.verbatim:
            raise ValueError("--spreadsheet and --verbatim conflict. Leave one out.")
        for name, formats in serves.items():
            if self.is_set(name) and self.format not in formats:
                raise ValueError(f"--{name} needs --format {' or '.join(formats)}.")
        return self
