import pytest

import kinsplit
from tests import corpora
from tests.reference import Result


@pytest.fixture
def root(tmp_path):
    return tmp_path / "splits"


@pytest.fixture
def weekly(client, tmp_path, root):
    """Runs a job in the series. With a week, on that week's corpus in place of the last."""
    corpus = None

    def run(week=None, name=None, **settings):
        nonlocal corpus
        if week:
            corpus = corpora.images(tmp_path / "corpus", corpora.WEEKS[week])
        usual = {"group_by": "album", "test_size": 30, "validation_size": 0, "series": root}
        usual |= {"output": root / name} if name else {}
        job = kinsplit.Job(**corpus.settings | usual | settings)
        return Result(corpus, job, kinsplit.run(job, client))

    return run
