"""Speed and memory, each beside its peers in one run. Start them from the checkout: `python -m benchmarks.matmul`."""
