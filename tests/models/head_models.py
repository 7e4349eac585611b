"""Tiny Qwen3.5 models with a multi-token prediction head. transformers' `MtpModel` is its oracle."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from tests.models.hybrid_models import tiny_hybrid

PUBLISHED_NAMES = {
    "layers.0.mtp_block.": "mtp.layers.0.", "layers.0.eh_proj.": "mtp.fc.",
    "layers.0.post_norm.": "mtp.norm.",
    "layers.0.enorm.": "mtp.pre_fc_norm_embedding.", "layers.0.hnorm.": "mtp.pre_fc_norm_hidden.",
}  # fmt: skip
WORDS = 24  # tokens of the simple language


class WithHead(NamedTuple):
    folder: Path
    oracle: Any
    head: Any

    def head_outputs(self, outputs_before, ids):
        """For [batch, tokens] ids, and the output at the position before each."""
        positions = torch.arange(ids.shape[1]).expand(len(ids), -1)
        return self.head.forward_layer(0, outputs_before, positions, None, input_ids=ids)

    def draft_logits(self, ids, depth):
        """For the token after `ids`, of which the last `depth` are a draft."""
        ids = torch.tensor([ids])
        before = self.oracle.model(ids[:, : -1 - depth]).last_hidden_state
        for _ in range(1 + depth):
            before = torch.cat(
                [before, self.head_outputs(before, ids[:, 1 : 1 + before.shape[1]])[:, -1:]], 1
            )
        return self.oracle.lm_head(before[0, -1])

    def save(self):
        self.oracle.save_pretrained(self.folder)
        tensors = load_file(self.folder / "model.safetensors")
        for name, tensor in self.head.state_dict().items():
            tensors |= {
                name.replace(a, b): tensor.clone() for a, b in PUBLISHED_NAMES.items() if name.startswith(a)
            }
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})
        return self


def tiny_with_head(folder, **options):
    from transformers.modeling_layers import MtpModel

    _, oracle = tiny_hybrid(folder, **options)
    oracle.config.num_mtp_layers, oracle.config.mtp_layer_types = 1, ["full_attention"]
    head, generator = MtpModel(oracle, 1).eval().requires_grad_(False), torch.Generator().manual_seed(1)
    for name, parameter in head.layers.named_parameters():
        parameter.normal_(
            0, 0.3 if "norm" in name else 1.2 * parameter.shape[-1] ** -0.5, generator=generator
        )
    return WithHead(Path(folder), oracle, head).save()


def sentences(count, length, generator):
    """Each word is usually followed by 5 * word + 1, and one time in ten by any."""
    ids = torch.randint(WORDS, (count, length), generator=generator)
    follows = torch.rand(count, length, generator=generator) > 0.1
    for t in range(1, length):
        ids[:, t] = torch.where(follows[:, t], (5 * ids[:, t - 1] + 1) % WORDS, ids[:, t])
    return ids


def trained_with_head(folder, **options):
    """The model and its head learn that language together. The head also learns to read its own output."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    model = tiny_with_head(folder, vocab_size=32, **layers, **options)
    modules, generator = torch.nn.ModuleList([model.oracle, model.head]), torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(modules.requires_grad_().parameters(), 0.01)
    for _ in range(25):
        ids = sentences(12, 16, generator)
        outputs, loss = model.oracle.model(ids[:, :-1]).last_hidden_state, 0
        for depth in 1, 2, 3:
            loss += F.cross_entropy(model.oracle.lm_head(outputs).flatten(0, 1), ids[:, depth:].flatten())
            if depth < 3:
                outputs = model.head_outputs(outputs[:, :-1], ids[:, depth:-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    modules.requires_grad_(False)
    return model.save()
