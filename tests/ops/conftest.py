from tests.kernels import dtype, gpu, kernels  # noqa: F401
