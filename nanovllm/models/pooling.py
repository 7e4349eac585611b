"""How a checkpoint *pools* a text into one vector: an embedding, or a classifier's logits.

Attention is causal, so only the last token has seen the whole text. We pool nothing but that token's state.
"""

from typing import Any, NamedTuple

from nanovllm.models.fields import Fields
from nanovllm.models.loading.files import Files
from nanovllm.options import checks


class Pooling(NamedTuple):
    """The defaults are those of a causal model without sentence-transformers' files."""

    normalizes: bool = True
    prefix: str = ""  # put in front of every text
    lowercases: bool = False
    uses_chat_template: bool = False  # a text is a user's message
    max_tokens: int | None = None  # a longer text is cut
    refusal: str | None = None  # why we cannot embed with this checkpoint. It may still generate
    # For a classifier.
    labels_are_exclusive: bool = False  # a softmax gives their probabilities, and otherwise a sigmoid
    pad_id: int | None = None  # it reads the last token that is not this one


def read_pooling(files: Files, values: dict[str, Any], num_labels: int) -> Pooling:
    """`values` is config.json."""
    config = Fields(values)
    if num_labels:
        return Pooling(
            refusal="it is a classifier: use classify()",
            labels_are_exclusive=num_labels > 1
            and config.get("problem_type") != "multi_label_classification",
            pad_id=config.section("text_config").get("pad_token_id", config.get("pad_token_id")),
        )
    try:
        if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
            raise ValueError("its attention goes both ways, and only causal attention is supported")
        return _read_modules(files) if files.has("modules.json") else Pooling()
    except (ValueError, OSError) as error:
        return Pooling(refusal=str(error))


def _read_modules(files: Files) -> Pooling:
    def optional(name: str) -> Fields:
        return Fields(files.json(name, is_optional=True))

    modules = files.json("modules.json", list[dict[str, Any]])
    folders = {str(each.get("type")).rpartition(".")[2]: each.get("path") for each in modules}
    for kind in folders:
        checks.choice("each module in modules.json", kind, ("Transformer", "Pooling", "Normalize"))
    pooling = Fields(files.json(f"{folders.get('Pooling', '1_Pooling')}/config.json"))
    # Older files have a flag for each mode.
    flags = [key for key, is_on in pooling.values.items() if key.startswith("pooling_mode_") and is_on]
    mode = pooling.get("pooling_mode", [key.removeprefix("pooling_mode_") for key in flags] or "mean")
    if mode not in ("lasttoken", ["lasttoken"]):
        raise checks.refuse("its pooling mode", "'lasttoken'", mode)
    text, model = optional("sentence_bert_config.json"), optional("config_sentence_transformers.json")
    if text.get("processing_kwargs"):
        raise ValueError("'processing_kwargs' in sentence_bert_config.json is not supported")
    length = text.get("max_seq_length", optional("tokenizer_config.json").get("model_max_length"))
    return Pooling(
        normalizes="Normalize" in folders,
        prefix=str(model.section("prompts").get(str(model.get("default_prompt_name")), "")),
        lowercases=text.flag("do_lower_case"),
        uses_chat_template="message" in text.section("modality_config").values,
        max_tokens=length if isinstance(length, int) and length > 0 else None,
    )
