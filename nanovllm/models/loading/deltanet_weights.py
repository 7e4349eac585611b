"""Says which parts of a checkpoint's tensors make up a Gated DeltaNet layer."""

from dataclasses import replace

import torch

from nanovllm.models.config import ModelConfig
from nanovllm.models.loading.formats import Storage
from nanovllm.models.loading.table import Table
from nanovllm.models.loading.tensors import Part
from nanovllm.models.mixers import DeltaNet
from nanovllm.models.ranks import Ranks
from nanovllm.ops.deltanet import DeltaRule
from nanovllm.ops.types import Norm, Weight


def load_deltanet(name: str, config: ModelConfig, table: Table, ranks: Ranks) -> DeltaNet:
    """A rank has some of the heads. So it takes its share of the queries, of the keys and of the values."""
    sizes, hidden = config.deltanet, config.hidden_size
    assert sizes
    key_width, value_width = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
    keys, values, heads = ranks.share(key_width), ranks.share(value_width), ranks.share(sizes.value_heads)
    channels = 2 * key_width + value_width
    shares = [
        slice(first + share.start, first + share.stop)
        for first, share in ((0, keys), (key_width, keys), (2 * key_width, values))
    ]
    qkvz = [Part(f"{name}.in_proj_qkv.weight", (channels, hidden), rows) for rows in shares]
    qkvz.append(Part(f"{name}.in_proj_z.weight", (value_width, hidden), values))
    ba = [Part(f"{name}.in_proj_{letter}.weight", (sizes.value_heads, hidden), heads) for letter in "ba"]
    if table.storage != Storage():
        # We never quantize b and a: they are tiny, and an error in a compounds from token to token.
        as_stored = replace(table, storage=Storage(table.storage.stored))
        matrices: tuple[Weight, Weight | None] = table.matrix(*qkvz), as_stored.matrix(*ba)
    else:
        matrices = table.matrix(*qkvz, *ba), None

    conv = table.tensor(*(Part(f"{name}.conv1d.weight", (channels, 1, sizes.taps), rows) for rows in shares))
    log_rate, rate_bias = (
        table.tensor(Part(f"{name}.{tensor}", (sizes.value_heads,), heads), dtype=torch.float32)
        for tensor in ("A_log", "dt_bias")
    )
    # Unlike the model's other norms, this one stores its weight as it is used.
    norm = table.tensor(Part(f"{name}.norm.weight", (sizes.value_dim,)), dtype=torch.float32)
    rule = DeltaRule(conv.squeeze(1), log_rate, rate_bias, Norm(norm, config.norm_eps))
    out = table.matrix(Part(f"{name}.out_proj.weight", (hidden, value_width), columns=values))
    return DeltaNet(*matrices, rule, out, sizes.key_dim)
