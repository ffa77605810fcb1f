"""Keeping the search's fit in an output, and taking it up in the next run."""

from pydantic import TypeAdapter

from kinsplit.incremental import ledger
from kinsplit.incremental.previous import Previous
from kinsplit.output.files import Staged, stage_file
from kinsplit.runtime import scratch
from kinsplit.runtime.tasks import Stage, Task
from kinsplit.search.fit import Fit

_FIT = TypeAdapter(Fit)


def keep(task: Task, fit: Fit, output: str) -> list[Staged]:
    files = {
        ledger.FIT: _FIT.dump_json(fit._replace(coder_url="", cells_url="")),
        ledger.CODER: bytes(scratch.read(fit.coder_url)),
        ledger.CELLS: bytes(scratch.read(fit.cells_url)),
    }
    return [stage_file(task, output, path, data) for path, data in files.items()]


def restore(stage: Stage, previous: Previous) -> Fit:
    paths = (ledger.FIT, ledger.CODER, ledger.CELLS)
    return stage.one("restore", _restore, *(previous.under(path)[0] for path in paths))


def _restore(task: Task, fit: ledger.Kept, coder: ledger.Kept, cells: ledger.Kept) -> Fit:
    scratch.write(task.url("coder"), coder.read())
    scratch.write(task.url("cells"), cells.read())
    own = _FIT.validate_json(fit.read())
    return own._replace(coder_url=task.url("coder"), cells_url=task.url("cells"))
