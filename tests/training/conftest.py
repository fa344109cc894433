import pytest

from tests.kernels import dtype, gpu, kernels  # noqa: F401


@pytest.fixture
def fused_throughout(caplog, launches):
    yield
    assert not [record.message for record in caplog.get_records("call") if "slower code" in record.message]
    assert launches["exq_rotate"]
