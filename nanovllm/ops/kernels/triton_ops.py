"""`Ops` in Triton: which launcher is each op."""

from functools import partial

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
    sigmoid_gate = staticmethod(partial(activations.apply_gate, activation="sigmoid"))
    gelu_gate = staticmethod(partial(activations.apply_gate, activation="gelu"))
    look_up = staticmethod(elementwise.look_up)
    soft_cap = staticmethod(activations.soft_cap)
    gated_delta_rule = staticmethod(decode.gated_delta_rule)
    edit_logits = staticmethod(logits.edit_logits)
    sample = staticmethod(sampler.sample)
    logprobs = staticmethod(logits.logprobs)
