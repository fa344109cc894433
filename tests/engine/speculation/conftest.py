from unittest import mock

import pytest

from hf_exq.engine.speculation import draft_models
from hf_exq.engine.speculation.drafters import Costs
from tests.cli.conftest import command  # noqa: F401
from tests.engine.conftest import built, caches_stay_paged, small_steps, steps  # noqa: F401
from tests.engine.model.architectures.conftest import fused_throughout  # noqa: F401
from tests.kernels import gpu, kernels  # noqa: F401


@pytest.fixture
def cheap_drafts(monkeypatch):
    """Makes drafts cost what they do on a GPU, and a draft model seem free, even if it is as large as the target."""
    sizes, real = iter([0, 1] * 100), Costs.of

    def as_on_a_gpu(model, *most):
        own = model.decoder.kernels
        with mock.patch.object(own, "limits", own.limits._replace(is_cpu=False)):
            return real(model, *most)

    monkeypatch.setattr(draft_models, "_bytes_read", lambda *_: next(sizes))
    monkeypatch.setattr(Costs, "of", as_on_a_gpu)
