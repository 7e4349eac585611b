"""The activation functions: for a matmul's epilogue, and as kernels of their own."""

import triton
import triton.language as tl
from torch import Tensor

from nanovllm.ops.kernels.launch import await_inputs, cdiv, launch

_CHUNK = 1024


def gated_product(x: Tensor, activation: str) -> Tensor:
    """The first half of each row is the gate, and its second half is `up`."""
    gate, up = x.chunk(2, 1)
    return apply_gate(up, gate, activation)


def apply_gate(x: Tensor, gate: Tensor, activation: str) -> Tensor:
    """The rows of both may have any stride."""
    out, (tokens, width) = x.new_empty(x.shape), x.shape
    sizes = width, x.stride(0), gate.stride(0), gate.shape[1] == 1
    launch(_gate, (tokens, cdiv(width, _CHUNK)), x, gate, out, *sizes, activation, _CHUNK)
    return out


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    tokens, width = logits.shape
    launch(_soft_cap, (tokens, cdiv(width, _CHUNK)), logits, cap, width, _CHUNK)
    return logits


@triton.jit
def activate(gate, up, ACTIVATION: tl.constexpr):
    """As ACTIVATIONS in reference.py, or "sigmoid". Both inputs are fp32."""
    if ACTIVATION == "silu":
        y = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "gelu":  # (1 + tanh(z)) / 2 is sigmoid(2 z), and the constant is 2 sqrt(2 / pi)
        y = gate * tl.sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * up
    elif ACTIVATION == "clamped":
        gate = tl.minimum(gate, 7.0, tl.PropagateNan.ALL)
        y = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0, tl.PropagateNan.ALL) + 1)
    else:
        tl.static_assert(ACTIVATION == "sigmoid")
        y = up * tl.sigmoid(gate)
    return y


@triton.jit
def _gate(
    x_ptr, gate_ptr, out_ptr, WIDTH: tl.constexpr, X_STRIDE: tl.constexpr, GATE_STRIDE: tl.constexpr,
    IS_SCALAR: tl.constexpr, ACTIVATION: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    await_inputs(SM)
    gate_ptr += row * GATE_STRIDE
    gate = tl.load(gate_ptr) if IS_SCALAR else tl.load(gate_ptr + columns, columns < WIDTH, 0.0)
    x = tl.load(x_ptr + row * X_STRIDE + columns, columns < WIDTH, 0.0)
    y = activate(gate.to(tl.float32), x.to(tl.float32), ACTIVATION)
    tl.store(out_ptr + row * WIDTH + columns, y, columns < WIDTH)


@triton.jit
def _soft_cap(x_ptr, cap, WIDTH: tl.constexpr, CHUNK: tl.constexpr, SM: tl.constexpr):
    columns = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    ptrs = x_ptr + tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(SM)
    x = tl.load(ptrs, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(ptrs, cap * (2 * tl.sigmoid(x * (2 / cap)) - 1), columns < WIDTH)
