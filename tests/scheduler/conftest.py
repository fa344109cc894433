from tests.engine.conftest import built, caches_stay_paged, small_steps, steps  # noqa: F401
from tests.engine.speculation.conftest import cheap_drafts  # noqa: F401
from tests.kernels import gpu, kernels  # noqa: F401
