"""The maths. types.py defines `Ops`, and these classes implement it:

ReferenceOps (reference.py)       a plain transformer in PyTorch
  TorchOps (torch_ops.py)         adds the quantized KV cache, recurrent layers and logit edits
    CpuOps, TiledOps, TokenByTokenOps   for a CPU, a GPU without Triton, and batch invariance
TritonOps (kernels/triton_ops.py) the GPU's kernels
  InvariantOps                    the same kernels, launched for batch invariance
"""
