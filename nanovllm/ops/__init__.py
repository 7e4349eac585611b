"""The maths. `reference` (PyTorch) and `kernels` (Triton) each implement the `Ops` of `interface`."""
