from tests.kernels import dtype, gguf_type, gpu, kernels  # noqa: F401
