"""The settings of `audit` and `calibrate`: those of `run` that say how to read, and their own."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kinsplit.job import Job
from kinsplit.setting_types import Name, Url
from kinsplit.settings import about

#: How a corpus is read, and what ties its rows.
CORPUS = (
    *(name for name in Job.model_fields if Job.describe(name)["topic"] in ("Input", "Columns")),
    *("threshold", "group_by", "exact_keys", "pairs", "pair_columns"),
    *("label", "label_type", "keep_na_labels", "image_column"),
)
_RUNNING = (
    *(name for name in Job.model_fields if Job.describe(name)["topic"] == "Cluster"),
    *("seed", "output", "work", "keep_work", "as_json", "result_file", "log_format"),
)


class Inspection(Job):
    """A job that looks at a corpus and splits nothing."""

    #: The further settings of `run` that the command takes.
    borrowed: ClassVar[tuple[str, ...]]

    output: Annotated[
        Url, about("Output", "URL", "A folder for the report and its page.", changes_answer=False)
    ] = ""

    @classmethod
    def names(cls) -> dict[str, str]:
        foreign = Job.model_fields.keys() - {*CORPUS, *_RUNNING, *cls.borrowed}
        return {name: field for name, field in super().names().items() if field not in foreign}


class Audit(Inspection):
    command = "audit"
    borrowed = (
        *("search_recall", "seal", "stratify_by", "time", "time_format", "time_zone"),
        "trust_times",
        *("expected_accuracy", "metric_sd", "confidence", "group_correlation"),
    )

    split_column: Annotated[
        Name | None, about("Split", "COLUMN", "The column that names each row's set.")
    ] = None
    splits: Annotated[
        Url | None, about("Split", "TABLE", "A table of ids and sets, or a kinsplit output.")
    ] = None
    max_leaked_share: Annotated[
        float,
        Field(ge=0, le=1),
        about("Split", "SHARE", "The share of a held-out set that may leak. Default: none."),
    ] = 0
    max_unchecked_share: Annotated[
        float,
        Field(ge=0, le=1),
        about("Split", "SHARE", "The share of a set that may be unknown or have nothing to check."),
    ] = 0.05

    @property
    def set_column(self) -> str:
        return self.split_column or "split"

    @property
    def more_columns(self) -> list[tuple[str, str]]:
        own = [] if self.splits else [("--split-column", self.set_column)]
        return super().more_columns + own

    @property
    def more_tables(self) -> list[tuple[str, str]]:
        return [("--splits", self.splits)] if self.splits else []

    @property
    def more_names(self) -> list[str]:
        return ["id", self.id, self.set_column] if self.splits else []

    @model_validator(mode="after")
    def _check_audit(self) -> Self:
        if not (self.split_column or self.splits):
            raise ValueError("Name the split: --split-column, --splits or a kinsplit output.")
        if not (self.has_vectors or self.link_names or self.time):
            raise ValueError(
                "Nothing could show a leak. Pass --embeddings, --group-by, --pairs or --time."
            )
        return self


class Calibration(Inspection):
    command = "calibrate"
    borrowed = ("max_group_rows", "time_zone")

    threshold: Annotated[
        float | None,
        Field(gt=0, le=1),
        about("Groups", "COSINE", "A threshold to show besides the steps of 0.01."),
    ] = None
    min_threshold: Annotated[
        float, Field(ge=0.01, le=0.99), about("Groups", "COSINE", "The lowest threshold to show.")
    ] = 0.7

    @model_validator(mode="after")
    def _check_vectors(self) -> Self:
        if not self.has_vectors:
            raise ValueError("A threshold needs vectors. Pass --embeddings or --embedding-column.")
        return self
