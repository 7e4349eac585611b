"""What a step returns in place of a sample, for an embedding or a classifier. It needs no logits."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from nanovllm.models.decoder import Decoder
from nanovllm.ops.types import Residual
from nanovllm.runtime.transfer import to_device


def read_vectors(decoder: Decoder, hidden: Tensor, tokens: list[int]) -> Callable[[], np.ndarray]:
    """Queue the copy of these tokens' final states to the host, or of a classifier's logits for them."""
    if not tokens:
        return lambda: np.empty(0)
    x = Residual(hidden.index_select(0, to_device(np.array(tokens), hidden.device)))
    if decoder.classifier:
        vectors = decoder.ops.norm_linear(x, decoder.final_norm, decoder.classifier)
    else:
        vectors = decoder.ops.normalize(x, decoder.final_norm)
    on_host = vectors.float().to("cpu", non_blocking=True)
    # The final norm includes logit_scale. Dividing also makes a copy, which frees the pinned memory.
    return lambda: on_host.numpy() / decoder.config.logit_scale
