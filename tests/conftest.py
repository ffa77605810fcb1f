import itertools
import os

# Before any import that could look for cloud credentials.
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
os.environ.pop("DASK_SCHEDULER_ADDRESS", None)

import pytest

from kinsplit import Job
from kinsplit.driver import run_job
from kinsplit.runtime.cluster import local_client
from kinsplit.runtime.tasks import Budget, Stage
from kinsplit.tuning import Tuning
from tests.reference import Result


@pytest.fixture(scope="session")
def client():
    """One cluster of two worker processes for the whole run."""
    with local_client(workers=2) as own:
        yield own


@pytest.fixture
def stage(client, tmp_path):
    """Makes a stage with a given budget, in a new folder."""
    numbers = itertools.count()

    def make(task_bytes=2**24, fan_out=256):
        folder = str(tmp_path / f"stage{next(numbers)}")
        return Stage("test", folder, client, Budget(task_bytes, 2, fan_out))

    return make


@pytest.fixture
def split(client, tmp_path):
    """Runs a job on a written corpus, into a new folder unless one is named."""
    numbers = itertools.count()

    def run(corpus, tuning=None, **settings):
        settings.setdefault("output", tmp_path / f"split{next(numbers)}")
        job = Job(**corpus.settings | settings)
        return Result(corpus, job, run_job(job, client, tuning or Tuning()))

    return run
