"""Small checkpoints whose chat templates write tool calls, in each of the formats."""

import json
from functools import cache, partial
from itertools import pairwise

import jinja2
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
    "mistral": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
    "mistral_list": (
        "{{ ', ' if loop and not loop.first else '[TOOL_CALLS] [' }}"
        '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
        "{{ '' if loop and not loop.last else ']' }}"
    ),
    "gemma4": (
        "{% macro write(x) %}{% if x is string %}<|\"|>{{ x }}<|\"|>{% elif x is mapping %}{{ '{' }}"
        "{% for key in x | sort %}{{ key }}:{{ write(x[key]) }}{{ '' if loop.last else ',' }}{% endfor %}}"
        "{% elif x is iterable %}[{% for y in x %}{{ write(y) }}{{ '' if loop.last else ',' }}{% endfor %}]"
        "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
        "<|tool_call>call:{{ f.name }}{{ write(f.arguments) }}<tool_call|>"
    ),
    "harmony": (
        "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json<|message|>"
        "{{ f.arguments | tojson }}"
    ),
}
# Like the real templates, these refuse what those refuse, and silently leave out what those leave out.
MISTRAL = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ tools | tojson if tools and loop.first }}"
    "[INST]{{ m.content }}[/INST]{% elif m.role == 'tool' %}"
    "{{ raise_exception('id') if m.tool_call_id | length != 9 }}[TOOL_RESULTS]{{ m.tool_call_id }}"
    "{{ m.content }}[/TOOL_RESULTS]{% else %}{{ '[THINK]' + m.reasoning + '[/THINK]' if m.reasoning }}"
    "{{ m.content }}{% for call in m.tool_calls %}{% set f = call.function %}"
    "{{ raise_exception('id') if call.id | length != 9 }}@call{% endfor %}<end>{% endif %}{% endfor %}"
)
GEMMA = (
    "{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'tool' %}<|tool_response>{{ m.content }}<tool_response|>{% else %}"
    "{{ '<|turn>' + m.role + '\n' if loop.first or loop.previtem.role != 'tool' }}"
    "{{ '<|channel>thought\n' + m.reasoning + '\n<channel|>' if m.reasoning }}{{ m.content }}"
    "{% for call in m.tool_calls %}{% set f = call.function %}@call{% else %}<turn|>{% endfor %}"
    "{% endif %}{% endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}"
    "{{ '<|turn>assistant\n' }}{% elif add_generation_prompt and enable_thinking %}"
    "{{ '<|channel>thought\n' }}{% endif %}"
)
HARMONY = (
    "<|start|>system<|message|>{{ reasoning_effort }}{% for tool in tools or [] %}"
    "{{ tool.function.name + ': ' + tool.function.description }}{% endfor %}<|end|>{% for m in messages %}"
    "{% if m.tool_calls %}{{ raise_exception('both') if m.content and m.thinking }}{% if m.thinking %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% set f = m.tool_calls[0].function %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
MISTRAL_TAGS = "[INST] [/INST] [THINK] [/THINK] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]"
FAMILIES = {  # those that have a template and special tokens of their own
    "mistral": (MISTRAL, MISTRAL_TAGS),
    "mistral_list": (MISTRAL, MISTRAL_TAGS),
    "gemma4": (
        GEMMA,
        "<|turn> <turn|> <|think|> <|channel> <channel|> <|tool_call> <tool_call|> "
        '<|"|> <|tool_response> <tool_response|>',
    ),
    "harmony": (HARMONY, "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|> <|return|>"),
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


def write_call(form, name="f", /, **arguments):
    return _call_template(form).render(f={"name": name, "arguments": arguments})


@cache
def _call_template(form):
    environment = jinja2.Environment()
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # as in transformers
    return environment.from_string(CALLS[form])


def template(form):
    if form in FAMILIES:
        return FAMILIES[form][0].replace("@call", CALLS[form])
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
    own = FAMILIES[form][1].split() if form in FAMILIES else own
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
