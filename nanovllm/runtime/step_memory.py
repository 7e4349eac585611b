"""The memory that a step needs: plans that reach its peak, and an estimate for when none can be run."""

from array import array

from nanovllm.models.decoder import MLP, Decoder, Layer
from nanovllm.models.gemma import GemmaFeedForward
from nanovllm.models.mixture import Mixture
from nanovllm.ops.types import Experts
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.runtime.graphs import graph_sizes
from nanovllm.runtime.memory import MIB
from nanovllm.runtime.outputs.logits import slice_rows
from nanovllm.runtime.placing import estimate_image_bytes, largest_chunk
from nanovllm.step import Admission, Limits, Readout, StepPlan

SETUP_BYTES = 64 * MIB  # cuBLAS's workspaces


def trial_plans(decoder: Decoder, limits: Limits) -> list[StepPlan]:
    """Steps that together reach the peak memory use, and run every kind of sampling. They use block 0."""
    plain = _largest_plan(limits, SamplingParams(top_k=2))
    if decoder.tower:
        plain.image_chunks = [largest_chunk(decoder, limits, plain.counts[0])]
    processed = _largest_plan(limits, SamplingParams(top_k=2, presence_penalty=1, logprobs=20))
    processed.readouts = [
        Readout(0, [0] * min(len(processed.token_ids), 2 * slice_rows(limits.max_num_chunks)), 20)
    ]
    one_token = limits._replace(max_num_batched_tokens=1, max_model_len=1)
    return [plain, processed, _largest_plan(one_token, SamplingParams(logprobs=0))]


def _largest_plan(limits: Limits, params: SamplingParams) -> StepPlan:
    """As many tokens and samples as the limits allow, one of them with the longest context."""
    chunks = list(range(min(limits.max_num_chunks, limits.max_num_batched_tokens)))
    rows = [chunk % limits.max_num_seqs for chunk in chunks]
    counts, spare = [], limits.max_num_batched_tokens - len(chunks)
    for _ in chunks:
        counts.append(1 + min(spare, limits.max_model_len - 1))
        spare -= counts[-1] - 1
    starts = [0] * (len(chunks) - 1) + [limits.max_model_len - counts[-1]]
    admitted = [Admission(row, params, 0, 1, frozenset()) for row in set(rows)]
    return StepPlan(rows, starts, counts, array("i", [0]) * sum(counts), admitted, sampled=chunks)


def estimate_step_bytes(decoder: Decoder, limits: Limits, has_graphs: bool) -> int:
    """What `trial_plans` would measure, from the shapes alone."""
    model, itemsize = decoder.config, decoder.embedding.dtype.itemsize
    samples, hidden = limits.max_num_chunks, model.hidden_size
    per_layer = 2 * model.num_layers * model.per_layer_width

    def peak(tokens: int) -> int:
        activations = tokens * itemsize * (2 * hidden + per_layer + max(map(_widest, decoder.layers)))
        logits = model.vocab_size * (samples * itemsize + slice_rows(samples) * 4)  # and a slice in fp32
        return activations + logits

    tables = limits.max_num_seqs * 4 * (limits.max_model_len // limits.block_size)
    masks = samples * model.vocab_size // 8
    total = limits.max_num_batched_tokens * hidden * itemsize + tables + masks
    total += estimate_image_bytes(decoder, limits) if decoder.tower else 0
    total += peak(limits.max_num_batched_tokens) + SETUP_BYTES
    return total + (peak(graph_sizes(limits.max_num_batched_tokens, hidden)[-1]) if has_graphs else 0)


def _widest(layer: Layer) -> int:
    """The channels that a token needs at once: the results of the MLP's first matmul, and of the next op."""
    mlp = layer.mlp
    if isinstance(mlp, Mixture):
        return _experts_width(mlp.experts)
    if isinstance(mlp, GemmaFeedForward):
        return max(3 * mlp.mlp.gate_up.shape[0] // 2, _experts_width(mlp.routed.experts) if mlp.routed else 0)
    assert isinstance(mlp, MLP)
    return 3 * mlp.gate_up.shape[0] // 2


def _experts_width(experts: Experts) -> int:
    return experts.top_k * (experts.gate_up.shape[1] + experts.down.shape[1])
