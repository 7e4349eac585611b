"""A real checkpoint whose next token depends only on the last one, so that a test can write its lines."""

import json
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tests.support import tiny_model

# Each of the three ends of text is named by one file only.
SPECIAL = ["<unk>", "<s>", "</s>", "<config_end>", "<generation_end>", "<note>"]
PIECES = ["▁", "ab", "cd", "ef", "gh", "▁big", "▁world", "▁again"]
TOKENS = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + PIECES
ID = {token: id_ for id_, token in enumerate(TOKENS)}
PADDING, OVERFLOW, VOCAB = len(TOKENS), len(TOKENS) + 1, len(TOKENS) + 2  # ids that the tokenizer lacks
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ opening | default('>') }}{% endif %}"
)


def byte_ids(text):
    return [ID[f"<0x{byte:02X}>"] for byte in text.encode()]


def ids(*pieces):
    return [id_ for piece in pieces for id_ in ([ID[piece]] if piece in ID else byte_ids(piece))]


SCRIPTS = [
    ids(">", "ab", "cd", "ef", "gh", "</s>", "▁again", "!", "<config_end>", "?", "<generation_end>", "."),
    ids("1", "😀", "中", "▁big", "<note>", "▁world", "</s>"),
    [*ids("2"), PADDING, *ids("3", "</s>")],
    [*ids("4", "5"), OVERFLOW],
]


def save(folder):
    """With a SentencePiece-style tokenizer that falls back to bytes, and adds a BOS."""
    sizes = {"vocab_size": VOCAB, "hidden_size": VOCAB, "num_hidden_layers": 1}
    model = tiny_model(folder, "Llama", **sizes, eos_token_id=[ID["<config_end>"]]).oracle
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.model.embed_tokens.weight.copy_(torch.eye(VOCAB))[OVERFLOW] *= 1e6  # too large for float16
    model.lm_head.weight.zero_()[ID["<0x2E>"]] = 0.1  # "." is always the runner-up
    for script in SCRIPTS:
        for before, after in pairwise(script):
            model.lm_head.weight[after, before] = 1
    model.save_pretrained(folder)

    tokenizer = Tokenizer(models.BPE(ID, [], unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", ID["<s>"])])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**names, "chat_template": TEMPLATE}))
    generation = {"eos_token_id": [ID["<generation_end>"]], "temperature": 0.25, "top_k": 1, "top_p": 0.5}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
