"""The settings of `audit` and `calibrate`: those of `run` that say how to read, and a few more."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from kinsplit.config.job import Job
from kinsplit.config.setting_types import Name, Url
from kinsplit.config.settings import about, operational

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

    output: Annotated[Url, operational("Output", "URL")] = ""
    """A folder for report.json and report.html."""

    @classmethod
    def names(cls) -> dict[str, str]:
        foreign = Job.model_fields.keys() - {*CORPUS, *_RUNNING, *cls.borrowed}
        return {name: field for name, field in super().names().items() if field not in foreign}


class Audit(Inspection):
    command = "audit"
    borrowed = (
        *("search_recall", "seal", "stratify_by", "time", "time_format", "time_zone"),
        *("trust_times", "expected_accuracy", "metric_sd", "confidence", "group_correlation"),
    )

    split_column: Annotated[Name | None, about("Split", "COLUMN")] = None
    """The column that names each row's set."""
    splits: Annotated[Url | None, about("Split", "TABLE")] = None
    """A table of ids and sets, or a kinsplit output."""
    max_leaked_share: Annotated[float, Field(ge=0, le=1), about("Split", "SHARE")] = 0
    """The share of a held-out set that may leak. Default: none."""
    max_unchecked_share: Annotated[float, Field(ge=0, le=1), about("Split", "SHARE")] = 0.05
    """The share of a set whose ids may be unknown, or whose rows may have nothing to check."""

    @property
    def set_column(self) -> str:
        """The column that names each row's set, in the corpus or in `splits`."""
        return self.split_column or "split"

    @property
    def more_columns(self) -> list[tuple[str, str]]:
        columns = [] if self.splits else [("--split-column", self.set_column)]
        return super().more_columns + columns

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

    threshold: Annotated[float | None, Field(gt=0, le=1), about("Groups", "COSINE")] = None
    """One more threshold to show, besides the steps of 0.01."""
    min_threshold: Annotated[float, Field(ge=0.01, le=0.99), about("Groups", "COSINE")] = 0.7
    """The lowest threshold to show."""

    @model_validator(mode="after")
    def _check_vectors(self) -> Self:
        if not self.has_vectors:
            raise ValueError("A threshold needs vectors. Pass --embeddings or --embedding-column.")
        return self
