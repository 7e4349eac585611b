"""The ops in Triton. Tile sizes are fixed, and sizes that change from step to step are not specialised on,
so start-up can compile every kernel that generating needs. Tensors are contiguous."""

from nanovllm.ops.kernels.attention import attention
from nanovllm.ops.kernels.elementwise import rms_norm
from nanovllm.ops.kernels.experts import add_experts
from nanovllm.ops.kernels.linear import add_linear, linear
from nanovllm.ops.kernels.rope import rope_and_store
from nanovllm.ops.kernels.sampler import sample

__all__ = ["add_experts", "add_linear", "attention", "linear", "rms_norm", "rope_and_store", "sample"]
