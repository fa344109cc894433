"""Compiling the kernels, and the cache of what was compiled. None of it needs torch."""
