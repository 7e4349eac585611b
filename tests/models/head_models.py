"""Tiny Qwen3.5 models with a multi-token prediction head, under its published names."""

from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from tests.models.hybrid_models import tiny_hybrid

WORDS = 24  # tokens of the simple language


class WithHead(NamedTuple):
    folder: Path
    oracle: Any
    head: Any

    def head_tensors(self):
        return {f"mtp.{name}": tensor.clone() for name, tensor in self.head.state_dict().items()}

    def save(self):
        self.oracle.save_pretrained(self.folder)
        file = self.folder / "model.safetensors"
        save_file(load_file(file) | self.head_tensors(), file, {"format": "pt"})
        return self


def tiny_with_head(folder, **options):
    """The head is a model of one layer with another input, so any version of transformers can train it."""
    _, oracle = tiny_hybrid(folder, **options)
    config, generator = deepcopy(oracle.config), torch.Generator().manual_seed(1)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    head = type(oracle.model)(config)
    del head.embed_tokens
    head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = deepcopy(head.norm), deepcopy(head.norm)
    head.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
    for name, parameter in head.eval().requires_grad_(False).named_parameters():
        spread = 0.3 if "norm" in name else 1.2 * parameter.shape[-1] ** -0.5
        parameter.normal_(0, spread, generator=generator)
    return WithHead(Path(folder), oracle, head).save()


def head_oracle(folder):
    """transformers' own head, read from the folder. It gives the logits after `ids`, which end in a draft."""
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpModel

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    head = MtpModel.from_pretrained(model)

    @torch.no_grad()
    def logits(ids, num_drafted):
        ids = torch.tensor([ids])
        before = model.model(ids[:, : -1 - num_drafted]).last_hidden_state
        for length in range(before.shape[1], ids.shape[1]):
            positions = torch.arange(length)[None]
            outputs = head.forward_layer(0, before, positions, None, input_ids=ids[:, 1 : 1 + length])
            before = torch.cat([before, outputs[:, -1:]], 1)
        return model.lm_head(before[0, -1])

    return logits


def sentences(count, length, generator):
    """Each word is usually followed by 5 * word + 1, and one time in ten by any."""
    ids = torch.randint(WORDS, (count, length), generator=generator)
    follows = torch.rand(count, length, generator=generator) > 0.1
    for t in range(1, length):
        ids[:, t] = torch.where(follows[:, t], (5 * ids[:, t - 1] + 1) % WORDS, ids[:, t])
    return ids


def trained_with_head(folder):
    """The model and its head learn that language together. The head also learns to read its own output."""
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    _, oracle, head = model = tiny_with_head(folder, vocab_size=32, **layers)
    modules, generator = torch.nn.ModuleList([oracle, head]), torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam(modules.requires_grad_().parameters(), 0.01)
    for _ in range(25):
        ids = sentences(12, 16, generator)
        outputs, loss = oracle.model(ids[:, :-1]).last_hidden_state, 0
        for depth in 1, 2, 3:
            loss += F.cross_entropy(oracle.lm_head(outputs).flatten(0, 1), ids[:, depth:].flatten())
            if depth < 3:
                embedded = head.pre_fc_norm_embedding(oracle.model.embed_tokens(ids[:, depth:-1]))
                inputs = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(outputs[:, :-1])], -1))
                outputs = head(inputs_embeds=inputs, use_cache=False).last_hidden_state
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    modules.requires_grad_(False)
    return model.save()
