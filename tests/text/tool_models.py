"""Small checkpoints whose chat templates write tool calls, in each of the formats."""

import json
from itertools import pairwise

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import tiny_model

# How each family writes the call `f`. Like the real templates, these need `arguments` as a dict.
CALLS = {
    "hermes": '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
    "qwen3_xml": (
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
        "<parameter={{ key }}>\n"
        "{{ value | tojson if value is iterable and value is not string else value }}\n"
        "</parameter>\n{% endfor %}</function>\n</tool_call>"
    ),
    "llama3_json": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "minicpm5": (
        '<function name="{{ f.name }}">{% for key, value in f.arguments.items() %}<param name="{{ key }}">'
        "{{ '<![CDATA[' + value + ']]>' if value is string and '<' in value else value }}"
        "</param>{% endfor %}</function>"
    ),
}
TURNS = ["<end>", "<turn>", "<to_user>", "<to_tool>"]
TAGS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<function",
    "</function>",
    "<param ",
    "</param>",
]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
ASK = [{"role": "user", "content": "Is it cold in Oslo?"}]
# The scripted model thinks and calls a tool after a user's message, and answers after a tool's.
CALL_PIECES = ["<think>", "\nLook it up.\n", "</think>", "\n\nOne moment.\n", "<tool_call>"]
CALL_PIECES += ['\n{"name": "get_weather", ', '"arguments": {"city": "Oslo"}}\n', "</tool_call>"]
ANSWER_PIECES = ["It is ", "cold."]


def template(form):
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<turn>{{ m.role }}:"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% if 'tool_calls' in m %}{% for call in m.tool_calls %}{% set f = call.function %}"
        + CALLS[form]
        + "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}"
        "{{ '<to_tool>' if messages[-1].role == 'tool' else '<to_user>' }}{{ opening }}"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    )


def save_tokenizer(folder, form="hermes", tags="added", pieces=()):
    """One token for each byte. `tags` are "special" tokens, other "added" tokens, or "spelled" in bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({each: id_ for id_, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    own = [tag.strip() if form == "minicpm5" else tag for tag in (TAGS if form == "minicpm5" else TAGS[:4])]
    tokenizer.add_special_tokens(TURNS + (own if tags == "special" else []))
    tokenizer.add_tokens([*(own if tags == "added" else []), *(each for each in pieces if each not in own)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "chat_template": template(form)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def random_model(folder, form="hermes", tags="added"):
    end = save_tokenizer(folder, form, tags).token_to_id("<end>")
    return tiny_model(folder, "Llama", eos_token_id=end, max_position_embeddings=4096).folder


def scripted_model(folder, tags="added"):
    """Its next token depends only on the last one, as in tests/scripted.py."""
    tokenizer = save_tokenizer(folder, "hermes", tags, CALL_PIECES + ANSWER_PIECES)
    size = tokenizer.get_vocab_size() + tokenizer.get_vocab_size() % 2
    sizes = {"vocab_size": size, "hidden_size": size + size % 4, "num_hidden_layers": 1}
    model = tiny_model(folder, "Llama", **sizes, eos_token_id=tokenizer.token_to_id("<end>")).oracle
    model.model.layers[0].self_attn.o_proj.weight.zero_()
    model.model.layers[0].mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.model.embed_tokens.weight.copy_(torch.eye(size, sizes["hidden_size"]))
    model.lm_head.weight.zero_()
    for script in ["<to_user>", *CALL_PIECES, "<end>"], ["<to_tool>", *ANSWER_PIECES, "<end>"]:
        for before, after in pairwise(map(tokenizer.token_to_id, script)):
            model.lm_head.weight[after, before] = 2
    model.save_pretrained(folder)
    return folder
