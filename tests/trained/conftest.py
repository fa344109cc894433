import pytest

from tests.engine.conftest import caches_stay_paged, fused_calls, steps  # noqa: F401


@pytest.fixture(autouse=True)
def stays_on_the_engine(caplog):
    yield
    lines = [each.getMessage() for each in caplog.get_records("call")]
    assert not [line for line in lines if "slow" in line or "one at a time" in line]
