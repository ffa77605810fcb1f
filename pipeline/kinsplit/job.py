"""Every setting, declared once, for the flags, the job file and `Job` alike."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, ClassVar, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import (
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from kinsplit.setting_types import (
    Derivations,
    Duration,
    Encoding,
    JoinColumns,
    Keys,
    LocalPath,
    Memory,
    Moment,
    Name,
    Names,
    Renamings,
    Size,
    StorageOptions,
    TimeFormat,
    TwoColumns,
    Url,
    Urls,
    Values,
    Zone,
)
from kinsplit.settings import Settings, about, flag

#: Settings that mean nothing without another.
_NEEDS = {
    "embedding_id": ("embeddings", "embedding_column"),
    "label_type": ("label",),
    "keep_na_labels": ("label",),
    "min_per_class": ("label",),
    "vault": ("label",),
    "join": ("join_on",),
    "join_on": ("join",),
    "pair_columns": ("pairs",),
    "reference_metadata": ("group_by",),
    "roll_forward": ("time",),
    "also_previous": ("previous",),
    "fold_seal": ("folds",),
    "trust_row_order": ("embeddings",),
}
#: Settings that cannot go together, and why if that is not plain.
_CONFLICTS = {
    ("embedding_id", "positional_ids"): "",
    ("series", "previous"): "a series continues its own latest split",
    ("series", "independent"): "",
    ("stratify_by", "no_stratify"): "",
    ("scheduler", "workers"): "",
    ("scheduler", "worker_memory"): "",
    ("id", "positional_ids"): "",
    ("min_per_class", "no_stratify"): "",
    ("metric_sd", "expected_accuracy"): "each gives the variance of the score",
    **{
        (f"{name}_where", other): "the condition alone decides the set"
        for name in ("validation", "test")
        for other in (f"{name}_size", f"{name}_from", "roll_forward")
    },
    **{
        ("folds", f"validation_{name}"): "the folds take the place of the validation set"
        for name in ("size", "from", "where")
    },
    ("folds", "hold_out_old_groups"): "a group that lasts the whole period fits no forward fold",
    ("folds", "giant_groups"): "pieces of one giant would leak from fold to fold",
}
#: Settings that say how a run follows the one before it.
STEP_SETTINGS = ("previous", "also_previous", "roll_forward", "renamed_key", "dropped_key")
_NEEDS_TIME = (
    "validation_from",
    "test_from",
    "gap",
    "hold_out_old_groups",
    "undated",
    "time_format",
    "trust_times",
)


class Job(Settings):
    """The settings of one split, validated once. Bad ones raise `SettingsError`."""

    command: ClassVar[str] = "run"

    metadata: Annotated[
        Urls,
        Field(min_length=1),
        about("Input", "URL", "Parquet, CSV or JSON Lines: a file, folder, glob or @LIST."),
    ]
    embeddings: Annotated[
        Urls, about("Input", "URL", ".npy or .npz shards, or Parquet files of ids and vectors.")
    ] = ()
    embedding_column: Annotated[
        Name | None, about("Input", "NAME", "The list column, or .npz member, with the vectors.")
    ] = None
    embedding_id: Annotated[
        Name | None, about("Input", "COLUMN", "The id column of --embeddings. Default: --id.")
    ] = None
    id: Annotated[Name, about("Input", "COLUMN", "The column of unique ids.")] = "id"
    positional_ids: Annotated[
        bool, about("Input", "", "Use shard name and row number as the id.")
    ] = False
    trust_row_order: Annotated[
        bool, about("Input", "", "Pair vectors by position even where labels or keys disagree.")
    ] = False
    encoding: Annotated[
        Encoding, about("Input", "NAME", "The encoding of CSV and JSON Lines files.")
    ] = "utf-8"

    join: Annotated[
        Urls, about("Columns", "TABLE", "A side table, whose columns are added to the rows.")
    ] = ()
    join_on: Annotated[
        JoinColumns,
        about("Columns", "COLUMN", "What a side table is matched on: COLUMN or OURS=THEIRS."),
    ] = ()
    derive: Annotated[
        Derivations, about("Columns", "NAME=SQL", "A new column, from a DuckDB expression.")
    ] = ()
    where: Annotated[
        Names, about("Columns", "SQL", "A condition. Rows that fail it are excluded as filtered.")
    ] = ()
    missing: Annotated[
        Values, about("Columns", "VALUE", "A value that means empty, or COLUMN=VALUE.")
    ] = ()

    threshold: Annotated[
        float | None,
        Field(gt=0, le=1),
        about("Groups", "COSINE", "The least cosine of a pair. Required with embeddings."),
    ] = None
    group_by: Annotated[
        Keys,
        about("Groups", "KEY", "A column of values or lists that tie rows, or several with +."),
    ] = ()
    exact_keys: Annotated[
        bool, about("Groups", "", "Compare values as written: P7 is not p7, nor 007 7.")
    ] = False
    pairs: Annotated[
        Urls, about("Groups", "TABLE", "Known pairs: each row has the ids of two rows to tie.")
    ] = ()
    pair_columns: Annotated[
        TwoColumns, about("Groups", "A,B", "The two id columns of --pairs.")
    ] = "id_a,id_b"
    search_recall: Annotated[
        float,
        Field(gt=0, le=1),
        about("Groups", "SHARE", "The search's aim for pairs right at the threshold."),
    ] = 0.99
    seal: Annotated[
        Literal["exact", "exact-any-cost", "sample"],
        about("Groups", "", "Which held-out rows are compared with the whole corpus."),
    ] = "exact"
    fold_seal: Annotated[
        Literal["exact", "sample"],
        about("Groups", "", "The same for the rows of the folds. --seal sample implies sample."),
    ] = "exact"
    giant_groups: Annotated[
        Literal["train", "cut"],
        about("Groups", "", "Keep giant groups in train, or hold out pieces of them."),
    ] = "train"

    label: Annotated[
        Name | None, about("Classes", "COLUMN", "The target: a class, a list of them or a number.")
    ] = None
    label_type: Annotated[
        Literal["auto", "class", "number"],
        about("Classes", "", "Numbers are balanced in quantile bins. Floats are numbers."),
    ] = "auto"
    keep_na_labels: Annotated[
        bool, about("Classes", "", "Take NA, NULL and their like as classes, not as no label.")
    ] = False
    stratify_by: Annotated[
        Names, about("Classes", "COLUMN", "A column to balance. Default: the label.")
    ] = ()
    no_stratify: Annotated[bool, about("Classes", "", "Balance nothing.")] = False
    min_per_class: Annotated[
        int | None,
        Field(ge=1, le=10**6),
        about("Classes", "N", "The least rows of a class in each held-out set. Adds weights."),
    ] = None

    test_where: Annotated[
        Name | None, about("Sets", "SQL", "A condition. The rows that pass it are the test set.")
    ] = None
    validation_where: Annotated[Name | None, about("Sets", "SQL", "The same, for validation.")] = (
        None
    )
    train_only: Annotated[
        Name | None, about("Sets", "SQL", "A condition. The rows that pass it may only train.")
    ] = None
    folds: Annotated[
        int | None,
        Field(ge=2, le=50),
        about("Sets", "K", "Cross-validation folds, in place of the validation set."),
    ] = None

    expected_accuracy: Annotated[
        float, Field(gt=0, lt=1), about("Sizes", "SHARE", "The accuracy that you expect.")
    ] = 0.9
    metric_sd: Annotated[
        float | None,
        Field(ge=1e-30, le=1e30),
        about("Sizes", "S", "For another mean score: its standard deviation among rows."),
    ] = None
    half_width: Annotated[
        float,
        Field(gt=0),
        about("Sizes", "H", "The margin of error that you accept on that score."),
    ] = 0.01
    confidence: Annotated[
        float, Field(ge=0.5, lt=1), about("Sizes", "SHARE", "The confidence level of the margin.")
    ] = 0.95
    group_correlation: Annotated[
        float, Field(ge=0, le=1), about("Sizes", "RHO", "How alike errors are within a group.")
    ] = 1.0
    test_size: Annotated[
        Size | None, about("Sizes", "SIZE", "Rows (5000, 0) or a share (0.2), not the formula.")
    ] = None
    validation_size: Annotated[Size | None, about("Sizes", "SIZE", "The same, for validation.")] = (
        None
    )
    max_held_out_share: Annotated[
        float,
        Field(gt=0, lt=0.5),
        about("Sizes", "SHARE", "The most that the formula takes for each set."),
    ] = 0.2
    max_group_rows: Annotated[
        int | None,
        Field(ge=1, lt=2**62),
        about("Sizes", "N", "Larger groups stay in train. Default: 100 or the 99th percentile."),
    ] = None
    seed: Annotated[int, Field(ge=0, lt=2**63), about("Sizes", "N", "The seed of the draw.")] = 0

    time: Annotated[
        Name | None,
        about("Time", "COLUMN", "The capture time: train, then validation, then test."),
    ] = None
    time_format: Annotated[
        TimeFormat | None,
        about("Time", "FORMAT", "A strptime pattern, or a number's unit: s, ms, us or ns."),
    ] = None
    time_zone: Annotated[
        Zone, about("Time", "ZONE", "The zone of times without one, such as Europe/Paris.")
    ] = "UTC"
    trust_times: Annotated[
        bool, about("Time", "", "Keep times in the future and on cameras' reset dates.")
    ] = False
    validation_from: Annotated[
        Moment | None, about("Time", "TIME", "The start of validation. Default: automatic.")
    ] = None
    test_from: Annotated[
        Moment | None, about("Time", "TIME", "The start of test. Default: automatic.")
    ] = None
    gap: Annotated[
        Duration,
        about("Time", "DURATION", "Time left unused before each cutoff, such as 7d."),
    ] = timedelta()
    hold_out_old_groups: Annotated[
        bool, about("Time", "", "Also draw groups that began earlier, losing their earlier rows.")
    ] = False
    undated: Annotated[
        Literal["exclude", "train"], about("Time", "", "Where rows without a time go.")
    ] = "exclude"

    series: Annotated[
        Url | None,
        about(
            "History",
            "ROOT",
            "A folder of splits. Continue its latest, or start it.",
            changes_answer=False,
        ),
    ] = None
    previous: Annotated[
        Url | None, about("History", "OUTPUT", "An earlier split of this corpus, to continue.")
    ] = None
    also_previous: Annotated[
        Urls, about("History", "OUTPUT", "Another earlier split, whose training rows count too.")
    ] = ()
    independent: Annotated[
        bool,
        about(
            "History", "", "Go ahead beside earlier splits that this ignores.", changes_answer=False
        ),
    ] = False
    roll_forward: Annotated[
        bool, about("History", "", "Advance the cutoffs, and so draw a new test set.")
    ] = False
    renamed_key: Annotated[
        Renamings,
        about("History", "OLD=NEW", "A --group-by key of the last run, and its new name."),
    ] = ()
    dropped_key: Annotated[
        Keys, about("History", "KEY", "A --group-by key of the last run that ties no more rows.")
    ] = ()
    forget: Annotated[
        Url | None, about("History", "TABLE", "Ids whose codes the history must not keep.")
    ] = None

    reference_embeddings: Annotated[
        Urls, about("References", "URL", "Vectors. Rows that pair with one are excluded.")
    ] = ()
    reference_metadata: Annotated[
        Urls, about("References", "URL", "A table. Rows that share a key's value are excluded.")
    ] = ()

    output: Annotated[
        Url,
        about(
            "Output",
            "URL",
            "The folder for the result. Required, unless --series is to number it.",
            changes_answer=False,
        ),
    ] = ""
    work: Annotated[
        Url | None,
        about(
            "Output",
            "URL",
            "Scratch that all workers reach. Default: OUTPUT.work, or VAULT/_work",
            changes_answer=False,
        ),
    ] = None
    vault: Annotated[
        Url | None, about("Output", "URL", "A private folder for the test rows' labels and places.")
    ] = None
    test_budget: Annotated[
        int | None,
        Field(ge=1, le=10**6),
        about("Output", "N", "How often `score` may score the test set. Default: once."),
    ] = None
    image_column: Annotated[
        Name | None, about("Output", "COLUMN", "Each image's path or URL, for report.html.")
    ] = None
    keep_work: Annotated[
        bool,
        about("Output", "", "Keep the scratch, for later jobs to reuse.", changes_answer=False),
    ] = False
    max_excluded_share: Annotated[
        float,
        Field(ge=0, le=1),
        about("Output", "SHARE", "Fail if more rows are excluded.", changes_answer=False),
    ] = 0.25
    strict: Annotated[
        bool,
        about(
            "Output",
            "",
            "Fail where size, balance or the leak check falls short.",
            changes_answer=False,
        ),
    ] = False
    dry_run: Annotated[
        bool,
        about(
            "Output", "", "Check the inputs, print the plan, write nothing.", changes_answer=False
        ),
    ] = False
    # BaseModel has a method called `json`, so the attribute needs another name than the setting.
    as_json: Annotated[
        bool,
        Field(alias="json"),
        about("Output", "", "Print the result as JSON.", changes_answer=False),
    ] = False
    result_file: Annotated[
        LocalPath | None,
        about("Output", "PATH", "A JSON result, on success and on failure.", changes_answer=False),
    ] = None
    log_format: Annotated[
        Literal["text", "json"],
        about("Output", "", "The form of the command's standard error.", changes_answer=False),
    ] = "text"

    storage_option: Annotated[
        StorageOptions,
        Field(repr=False, exclude=True),
        about(
            "Cluster", "KEY=VALUE", "For the store, such as endpoint_url=URL.", changes_answer=False
        ),
    ] = ()
    patience: Annotated[
        Duration,
        about(
            "Cluster",
            "DURATION",
            "How long to wait for a failing store, or for a worker.",
            changes_answer=False,
        ),
    ] = timedelta(minutes=2)
    scheduler: Annotated[
        Name | None,
        about(
            "Cluster",
            "ADDRESS",
            "A running Dask scheduler. Default: DASK_SCHEDULER_ADDRESS, or a local cluster.",
            changes_answer=False,
        ),
    ] = None
    workers: Annotated[
        int | None,
        Field(ge=1, le=1024),
        about("Cluster", "N", "Local workers. Default: fits the machine.", changes_answer=False),
    ] = None
    worker_memory: Annotated[
        Memory | None,
        about(
            "Cluster", "BYTES", "Memory of each local worker, such as 2GiB.", changes_answer=False
        ),
    ] = None

    @property
    def has_vectors(self) -> bool:
        return bool(self.embeddings or self.embedding_column)

    @property
    def has_references(self) -> bool:
        return bool(self.reference_embeddings or self.reference_metadata)

    @property
    def balanced_columns(self) -> tuple[str, ...]:
        """The columns whose shares the held-out sets must keep."""
        if self.no_stratify:
            return ()
        label = [self.label] if self.label and (self.min_per_class or not self.stratify_by) else []
        return tuple(dict.fromkeys([*self.stratify_by, *label]))

    @property
    def conditions(self) -> dict[str, str]:
        """The expression of each setting that marks rows, if it is given."""
        given = {n: getattr(self, n) for n in ("test_where", "validation_where", "train_only")}
        return {name: sql for name, sql in given.items() if sql}

    @property
    def held_out_sets(self) -> list[str]:
        """Those that are asked for, test first."""
        names = ["test"] if self.folds else ["test", "validation"]
        return [name for name in names if getattr(self, f"{name}_size") != 0]

    @property
    def fixed_sets(self) -> list[str]:
        return [name for name in self.held_out_sets if f"{name}_where" in self.conditions]

    @property
    def drawn_sets(self) -> list[str]:
        return [name for name in self.held_out_sets if name not in self.fixed_sets]

    @property
    def class_columns(self) -> tuple[str, ...]:
        """The columns whose classes are counted: the balanced ones, then the label."""
        return tuple(dict.fromkeys([*self.balanced_columns, *filter(None, [self.label])]))

    @property
    def label_column(self) -> int:
        """The label's place among the `class_columns`."""
        return self.class_columns.index(str(self.label))

    @property
    def derived(self) -> dict[str, str]:
        """Each derived column's expression, in the order given."""
        return {name: sql for name, _, sql in (text.partition("=") for text in self.derive)}

    @property
    def join_columns(self) -> list[tuple[str, str]]:
        """For each side table, the corpus's column and the table's own."""
        given = self.join_on * len(self.join) if len(self.join_on) == 1 else self.join_on
        return [(ours, theirs or ours) for ours, _, theirs in (on.partition("=") for on in given)]

    @property
    def more_columns(self) -> list[tuple[str, str]]:
        """The columns that the rows stage does not read, each as its flag and its name."""
        return [("--image-column", self.image_column)] if self.image_column else []

    @property
    def more_tables(self) -> list[tuple[str, str]]:
        """The tables that only this command reads, each as its flag and its URL."""
        return [("--forget", self.forget)] if self.forget else []

    @property
    def more_names(self) -> list[str]:
        """The columns that it may read of those."""
        return ["id", self.id] if self.forget else []

    @property
    def link_names(self) -> tuple[str, ...]:
        """What ties rows besides their vectors, in the order of the links' `key` numbers."""
        return (*self.group_by, *(f"--pairs {url}" for url in self.pairs))

    @property
    def earlier_outputs(self) -> tuple[str, ...]:
        """The splits whose histories this one takes over, the one that it continues first."""
        return (self.previous, *self.also_previous) if self.previous else ()

    @property
    def keeps_sets(self) -> bool:
        """Whether the held-out sets and the cutoffs are those of an earlier split."""
        return bool(self.previous) and not self.roll_forward

    def stated(self) -> dict[str, Any]:
        """The settings as a report gives them."""
        return self.model_dump(mode="json", by_alias=True, include={*self.names().values()})

    def answer_settings(self) -> dict[str, Any]:
        """The settings that change the manifests, as JSON values.

        Defaults are left out, so that a release with more settings gives the same fingerprint.
        """
        names = {name for name in self.names().values() if self.describe(name)["changes_answer"]}
        names -= {"seal"} if self.seal == "exact-any-cost" and not self.folds else set()
        return self.model_dump(mode="json", include=names, exclude_defaults=True)

    @field_validator("validation_from", "test_from")
    @classmethod
    def _in_utc(cls, moment: datetime | None, info: ValidationInfo) -> datetime | None:
        if moment is None:
            return None
        zone = moment.tzinfo or ZoneInfo(info.data.get("time_zone", "UTC"))
        # Where clocks change, a local time has two meanings. The column's get the later one too.
        return max(moment.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1))

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.command == "run" and not (self.output or self.series):
            raise ValueError("--output is required. It is the folder for the result.")
        for (first, second), why in _CONFLICTS.items():
            if self.is_set(first) and self.is_set(second):
                both = f"{flag(first)} and {flag(second)}"
                raise ValueError(f"{both} conflict{f': {why}' * bool(why)}. Leave one out.")
        least, most = (1e-6 * (self.metric_sd or 1), 10 * self.metric_sd if self.metric_sd else 0.5)
        if not least <= self.half_width <= most and "half_width" in self.names():
            unit = "in the unit of --metric-sd" if self.metric_sd else "a share"
            raise ValueError(
                f"--half-width {self.half_width:g}: give {least:g} to {most:g}. It is {unit}."
            )
        if self.has_vectors and self.threshold is None and self.command != "calibrate":
            raise ValueError(
                "--threshold is required with embeddings: the least cosine at which two images "
                "are near-duplicates. It depends on the embedding model: run `kinsplit calibrate` "
                "on the same input to see what each value would do."
            )
        for name in (
            "threshold",
            "search_recall",
            "reference_embeddings",
            "giant_groups",
            "fold_seal",
            "forget",
        ):
            if self.is_set(name) and not self.has_vectors:
                raise ValueError(f"{flag(name)} needs --embeddings or --embedding-column.")
        for name in STEP_SETTINGS:
            if self.is_set(name) and not (self.previous or self.series):
                raise ValueError(f"{flag(name)} needs --series or --previous.")
        for name, others in _NEEDS.items():
            if self.is_set(name) and not all(map(self.is_set, others)):
                raise ValueError(f"{flag(name)} needs {' and '.join(map(flag, others))}.")
        if len(self.join_on) not in (1, len(self.join)):
            raise ValueError("Give --join-on once for all side tables, or once for each --join.")
        for name in _NEEDS_TIME:
            if self.is_set(name) and not self.time:
                raise ValueError(f"{flag(name)} needs --time, the column of capture times.")
        for name in ("validation", "test"):
            if self.is_set(f"{name}_from") and getattr(self, f"{name}_size") == 0:
                raise ValueError(f"--{name}-from conflicts with --{name}-size 0. Leave one out.")
        for name in ("vault", "test_budget"):
            if self.is_set(name) and self.test_size == 0:
                raise ValueError(f"{flag(name)} needs a test set. Leave out --test-size 0.")
        if self.validation_from and self.test_from:  # noqa: SIM102
            if self.test_from - self.validation_from <= self.gap:
                raise ValueError("--test-from must be later than --validation-from plus --gap.")
        if sum(s for s in (self.test_size, self.validation_size) if isinstance(s, float)) >= 1:
            raise ValueError("--test-size and --validation-size leave nothing to train. Lower one.")
        return self
