"""The settings of the commands that use a finished split."""

from typing import ClassVar

from kinsplit.job import Job
from kinsplit.setting_types import Duration, StorageOptions
from kinsplit.settings import Settings, like


class Reading(Settings):
    """How a finished output is reached."""

    command: ClassVar[str] = "open"

    storage_option: StorageOptions = like(Job, "storage_option")
    patience: Duration = like(Job, "patience")


class Request(Reading):
    command = "explain"

    as_json: bool = like(Job, "as_json")
