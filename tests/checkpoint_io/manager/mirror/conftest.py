import pytest

from checkpoint_io.manager.mirror import replicator
from tests.support.mirror import Places


@pytest.fixture
def places(tmp_path):
    yield Places(tmp_path)
    for each in list(replicator._process.replicators):  # None may go on trying in a later test.
        each.wait(each.request(lambda _: False))
