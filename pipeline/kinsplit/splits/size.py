"""The size formula alone, without a corpus."""

import math

from kinsplit.config.commands import SizeSettings
from kinsplit.reporting.size_warnings import few_errors, is_rough
from kinsplit.results.answers import SizeAnswer
from kinsplit.stages.sampling import sizing


def size(settings: SizeSettings) -> SizeAnswer:
    """Return the rows that the half-width needs or, given `test_size`, the half-width of those."""
    group_rows, half_width = settings.group_rows, settings.half_width
    effect = sizing.design_effect(group_rows, group_rows * group_rows, settings.group_correlation)
    if settings.test_size:
        rows = int(settings.test_size)
        effective = rows if effect == 1 else rows / effect
        half_width = sizing.half_width(settings, effective)
    else:
        effective = sizing.required_rows(settings)
        rows = math.ceil(effective * effect - 1e-9)
    return SizeAnswer(
        effective_rows=effective,
        half_width=half_width,
        rows=rows,
        design_effect=effect,
        confidence=settings.confidence,
        warnings=[few_errors("the set")] if is_rough(settings, effective) else [],
    )
