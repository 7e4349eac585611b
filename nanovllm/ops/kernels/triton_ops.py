"""`Ops` in Triton: which launcher is each op."""

from nanovllm.ops.kernels import activations, elementwise
from nanovllm.ops.kernels.attention import attend
from nanovllm.ops.kernels.attention import rope_and_store as rope
from nanovllm.ops.kernels.deltanet import decode
from nanovllm.ops.kernels.matmul.linear import LinearOps
from nanovllm.ops.kernels.sampling import logprobs as logits
from nanovllm.ops.kernels.sampling import sampler


class TritonOps(LinearOps):
    is_capturable = True

    normalize = staticmethod(elementwise.normalize)
    add_normalized = staticmethod(elementwise.add_normalized)
    flush = staticmethod(elementwise.flush)
    rope_and_store = staticmethod(rope.rope_and_store)
    attention = staticmethod(attend.attention)
    sigmoid_gate = staticmethod(activations.sigmoid_gate)
    gelu_gate = staticmethod(activations.gelu_gate)
    look_up = staticmethod(elementwise.look_up)
    soft_cap = staticmethod(activations.soft_cap)
    gated_delta_rule = staticmethod(decode.gated_delta_rule)
    edit_logits = staticmethod(logits.edit_logits)
    sample = staticmethod(sampler.sample)
    logprobs = staticmethod(logits.logprobs)
