import pytest
from support.script_kit import workers


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    assert not workers()
