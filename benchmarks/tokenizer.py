"""A generated tokenizer, so that a model with random weights has text to detokenise and send."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def word(id_: int) -> str:
    """A space, and the id in letters."""
    return (word(id_ // 26) if id_ >= 26 else " ") + chr(ord("a") + id_ % 26)


def with_generated_tokenizer(model: Path, target: Path) -> Path:
    """Make `target` a checkpoint with `model`'s config and weights, in which id i is the text `word(i)`.

    It decodes at byte level, as real ones do. It is for prompts given as ids.
    """
    target.mkdir(parents=True, exist_ok=True)
    for file in model.iterdir():
        if file.name in ("config.json", "generation_config.json", "model.safetensors.index.json"):
            shutil.copyfile(file, target / file.name)
        elif file.suffix == ".safetensors":
            (target / file.name).symlink_to(file.resolve())
    config = json.loads((target / "config.json").read_bytes())

    vocabulary = {word(id_).replace(" ", "Ġ"): id_ for id_ in range(config["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="Ġa"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(target / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHAT_TEMPLATE}
    (target / "tokenizer_config.json").write_text(json.dumps(settings))
    return target
