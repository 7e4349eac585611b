"""The ops in Triton. All tensors must be contiguous, unless an op says otherwise.

Tile sizes are fixed, and no kernel is specialized on a size that changes from step to step. So start-up
can compile every kernel that generation needs.
"""

from nanovllm.ops.kernels.attention.attend import attention
from nanovllm.ops.kernels.attention.rope_and_store import rope_and_store
from nanovllm.ops.kernels.deltanet.decode import gated_delta_rule
from nanovllm.ops.kernels.elementwise import flush, normalize, rms_norm, sigmoid_gate
from nanovllm.ops.kernels.matmul.experts import add_experts
from nanovllm.ops.kernels.matmul.linear import add_linear, linear, norm_linear
from nanovllm.ops.kernels.sampling.sampler import sample

__all__ = [
    "add_experts", "add_linear", "attention", "flush", "gated_delta_rule", "linear", "norm_linear",
    "normalize", "rms_norm", "rope_and_store", "sample", "sigmoid_gate",
]  # fmt: skip
