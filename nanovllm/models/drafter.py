"""The weights that make drafts: a smaller model, or the checkpoint's own head. N-gram lookup has none."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops import int4
from nanovllm.ops.reference import SLICE_ELEMENTS
from nanovllm.ops.types import Norm, Residual, Weight


class Head(NamedTuple):
    """The input of a multi-token prediction (MTP) head, whose rest is a decoder of one layer.

    At position t it reads the main model's normalized output there, and the token at t + 1. It predicts the
    token at t + 2. For a longer draft, its own output takes the place of the main model's.
    """

    embedding_norm: Norm
    hidden_norm: Norm
    projection: Weight  # of the two side by side

    def embed(self, decoder: Decoder, token_ids: Tensor, outputs_before: Tensor) -> Tensor:
        ops = decoder.ops
        decoder.embed(token_ids, embedded := torch.empty_like(outputs_before))
        pairs = (embedded, self.embedding_norm), (outputs_before, self.hidden_norm)
        return ops.linear(
            torch.cat([ops.normalize(Residual(x), norm) for x, norm in pairs], 1), self.projection
        )


@dataclass(frozen=True)
class Drafter:
    """A draft model has one too, with only `max_drafts`, since its caches need room for a draft."""

    max_drafts: int  # tokens in a draft
    decoder: Decoder | None = None  # the draft model, or the head's layer with the main model's embeddings
    head: Head | None = None
    ngram_lengths: tuple[int, int] | None = None  # of the shortest and the longest match

    def follow_update(self, main: Decoder) -> None:
        """If the head drafts from a 4-bit copy of the main model's `lm_head`, make that copy again."""
        if self.head and self.decoder and (copy := self.decoder.lm_head) is not main.lm_head:
            new = in_4_bits(main.lm_head.data)
            assert copy.scales is not None and new.scales is not None
            copy.data.copy_(new.data)
            copy.scales.copy_(new.scales)


def in_4_bits(matrix: Tensor) -> Weight:
    """Round each group of weights to the nearest of 16 evenly spaced values, one of which is 0."""
    parts = []
    for rows in matrix.split(max(4 * SLICE_ELEMENTS // matrix.shape[1], 1)):
        groups = rows.float().unflatten(1, (-1, int4.LARGEST_GROUP))
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-12)
        zeros = (-low / scales).round()
        codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
        parts.append(int4.pack(codes.flatten(1).byte(), zeros.int(), scales))
    data, scales = (torch.cat([getattr(part, name) for part in parts]) for name in ("data", "scales"))
    return Weight(data, int4.INT4, scales)
