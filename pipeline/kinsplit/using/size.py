"""The size formula alone."""

import math

from kinsplit.answers import Needed
from kinsplit.assignment import sizing
from kinsplit.job import Job
from kinsplit.output.notices import few_errors, is_rough
from kinsplit.requests import Sizing


def size(settings: Sizing) -> Needed:
    shared = settings.model_dump(exclude={"group_rows", "as_json"}, exclude_defaults=True)
    if settings.test_size and settings.metric_sd:
        shared["half_width"] = settings.metric_sd
    job, each = Job(metadata=".", output=".", **shared), settings.group_rows
    effect = sizing.design_effect(each, each * each, job.group_correlation)
    effective: float = sizing.required_rows(job)
    rows = math.ceil(effective * effect - 1e-9)
    if settings.test_size:
        rows = int(settings.test_size)
        effective = rows if effect == 1 else rows / effect
    return Needed(
        effective_rows=effective,
        half_width=sizing.half_width(job, effective) if settings.test_size else job.half_width,
        rows=rows,
        design_effect=effect,
        confidence=job.confidence,
        warnings=[few_errors("the set")] * is_rough(job, effective),
    )
