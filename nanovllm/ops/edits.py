"""What may happen to logits around the sampler: edits before it, and log-probabilities after it.

These are the plain PyTorch versions. kernels/sampling/logprobs.py has the same two functions in Triton.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from nanovllm.ops.reference import filter_cutoff
from nanovllm.ops.types import Array, SamplingTensors

GRAPH_ALTERNATIVES = 20  # a CUDA graph has room to report this many of the likeliest tokens
# A token's seed is noise_key + position * this. It is 2**64 / the golden ratio, which spreads seeds evenly.
NOISE_STRIDE = 0x9E3779B97F4A7C15 - 2**64


class Edits(NamedTuple):
    """Each is [samples]. All zeros leaves a sample's logits as they are."""

    first_bias: Array  # its biases are `num_biases` entries of EditTables from this one on
    num_biases: Array
    row: Array  # of its request
    length: Array  # how many of the request's tokens are penalized: all those before the sample, or 0
    prompt_length: Array
    repetition: Array  # fp32, like the next two
    presence: Array
    frequency: Array
    mask: Array  # 1 + an index into EditTables.masks, or 0


class EditTables(NamedTuple):
    biases: Tensor  # [entries, 2] int32: a token id (at most once for a sample), and the bits of an fp32
    masks: Tensor  # [masks, ceil(vocab_size / 32)] int32: a set bit allows a token
    block_tables: Tensor  # as in Batch
    token_ids: Tensor  # [blocks, block_size]: the token in each slot of the KV cache


class LogprobTensors(NamedTuple):
    """Column 0 is about the sampled or scored token. The others are the likeliest tokens, best first."""

    values: Tensor  # [samples, 1 + width] fp32
    ids: Tensor  # [samples, 1 + width] int32. Column 0 holds the token's rank, since its id is known


def edit_logits(logits: Tensor, edits: Edits, tables: EditTables) -> Tensor:
    out, vocab_size = logits.to(torch.float32, copy=True), logits.shape[1]
    block_size, bits = tables.token_ids.shape[1], torch.arange(32, device=out.device)
    for x, sample in zip(out, map(Edits._make, zip(*(field.tolist() for field in edits)))):
        if sample.num_biases:
            ids, bias = tables.biases[sample.first_bias : sample.first_bias + sample.num_biases].unbind(1)
            x[ids] += bias.view(torch.float32)
        if sample.length:
            blocks = tables.block_tables[sample.row, : -(-sample.length // block_size)]
            seen = tables.token_ids[blocks].flatten()[: sample.length]
            x[seen] = torch.where(x[seen] > 0, x[seen] / sample.repetition, x[seen] * sample.repetition)
            generated, counts = seen[sample.prompt_length :].unique(return_counts=True)
            x[generated] -= sample.presence + sample.frequency * counts.float()
        if sample.mask:
            allowed = (tables.masks[sample.mask - 1, :, None] >> bits) & 1
            x.masked_fill_(allowed.flatten()[:vocab_size] == 0, -torch.inf)
    return out


def logprobs(
    logits: Tensor, ids: Tensor, counts: Tensor, sampling: SamplingTensors | None, out: LogprobTensors
) -> None:
    """Fill the first counts[i] columns of row i of `out`, for the token ids[i]. The rest is undefined.

    With `sampling`, they are of the distribution after the temperature and the filters. A greedy sample has
    neither. A row's result does not depend on the other rows, to the bit.
    """
    rows = counts.nonzero()[:, 0]
    x, own = logits[rows].float(), ids[rows, None].long().clamp(min=0)
    if sampling:
        params = SamplingTensors(*(field[rows, None] for field in sampling))
        is_random = params.temperature > 0
        if (is_random & ((params.top_k > 0) | (params.top_p < 1) | (params.min_p > 0))).any():
            x = x.masked_fill(is_random & (x < filter_cutoff(x, params)), -torch.inf)
        x = (x - x.amax(-1, keepdim=True)) / params.temperature.where(is_random, 1)
    values = x.log_softmax(-1)
    out.values[rows, :1] = values.gather(1, own)
    out.ids[rows, 0] = 1 + (x > x.gather(1, own)).sum(-1, dtype=torch.int32)
    if (counts > 1).any():
        top = x.topk(out.ids.shape[1] - 1).indices
        out.values[rows, 1:], out.ids[rows, 1:] = values.gather(1, top), top.int()
