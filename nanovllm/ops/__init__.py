"""The maths. types.py defines `Ops`, and these classes implement it:

ReferenceOps (reference.py)       a plain transformer in PyTorch
  TorchOps (torch_ops.py)         adds what only some models or steps use, such as a quantized KV cache
    CpuOps, TiledOps, TokenByTokenOps   for a CPU, a GPU without Triton, and batch invariance
TritonOps (kernels/triton_ops.py) the GPU's kernels
  InvariantOps                    the same kernels, launched for batch invariance
"""
