"""The kernels: their build, binding and weight layout, and the ops that run them."""
