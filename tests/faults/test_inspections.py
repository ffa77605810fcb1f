"""`audit` and `calibrate` through a killed worker, and through a failure and a second start."""

import pytest

from kinsplit.config.inspections import Audit, Calibration
from kinsplit.pipelines import inspecting
from tests.faults.grid import SETTINGS, TUNING
from tests.pipelines.audit import audits


@pytest.mark.parametrize(
    ("command", "stage"),
    [("audit", "seal"), ("audit", "judge"), ("audit", "publish"), ("calibrate", "compare")],
)
def test_the_answer_is_that_of_an_undisturbed_job(client, steps, hooks, tmp_path, command, stage):
    settings = audits.at_random(tmp_path / "corpus", 0)[0].settings | SETTINGS

    def answer(**more):
        job = (
            Audit(**settings, split_column="set", **more)
            if command == "audit"
            else Calibration(**settings, **more)
        )
        report = getattr(inspecting, command)(job, client, TUNING)
        of_the_output = {"output", "settings", "repair", "repair_keeps_sets"}
        return report.model_dump(exclude={"timings", *of_the_output})

    expected = answer()
    finished = steps.crash(lambda: answer(output=tmp_path / "out"), stage, None)
    steps.actions[stage, None] = hooks.kill.touch
    assert answer(output=tmp_path / "out") == expected
    assert "rows" in finished - {*steps.stages}
    assert not hooks.kill.exists()
    client.wait_for_workers(2)
