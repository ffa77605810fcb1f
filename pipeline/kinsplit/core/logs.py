"""What a run logs. Each record of the logger `kinsplit` has an `event` and its `fields`."""

import logging
from typing import Any

log = logging.getLogger("kinsplit")
log.addHandler(logging.NullHandler())


def log_event(event: str, message: str, level: int = logging.INFO, **fields: Any) -> None:
    """Log a message, with the event's name and fields that `--log-format json` prints."""
    log.log(level, "%s", message, extra={"event": event, "fields": fields}, stacklevel=2)
