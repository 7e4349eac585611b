"""A tokenizer in which every id is a word, so that a workload of ids can be sent as text."""

import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers

CHAT_TEMPLATE = "{% for message in messages %}w1 {{ message.content }} {% endfor %}w2"


def as_text(ids: Iterable[int]) -> str:
    return " ".join(f"w{id_}" for id_ in ids)


def with_word_tokenizer(checkpoint: Path, folder: Path, vocab_size: int) -> Path:
    """Make `folder` the same model as `checkpoint`, with this tokenizer. Any other word is id 0."""
    values = json.loads((checkpoint / "config.json").read_bytes())
    if values.get("model_type") == "qwen2":  # transformers would load Qwen2's own tokenizer class instead
        del values["model_type"]
    (folder / "config.json").write_text(json.dumps(values))
    for pattern in "generation_config.json", "*.safetensors*":
        for file in checkpoint.glob(pattern):
            (folder / file.name).symlink_to(file.resolve())
    tokenizer = Tokenizer(models.WordLevel({f"w{id_}": id_ for id_ in range(vocab_size)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
