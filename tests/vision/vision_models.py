"""Tiny random vision models, and transformers' processors and models as the oracle."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.models.hybrid_models import EXPERTS, HYBRID
from tests.models.window_models import MODELS
from tests.support import TINY

MARKERS = {
    "image_start_token": "<open>", "image_end_token": "<close>", "slice_start_token": "<slice>",
    "slice_end_token": "</slice>", "image_id_start_token": "<id>", "image_id_end_token": "</id>",
    "image_token": "<image>", "video_token": "<video>",
}  # fmt: skip
SPECIAL = ["<pad>", "<s>", "</s>", *MARKERS.values(), "<fake_token_around_image>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
ID = {token: id_ for id_, token in enumerate([*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
IMAGE = ID["<image>"]
# It writes images only for a user, as some real ones do.
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% elif m.role == 'user' %}MARK"
    "{% endif %}{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
)

_SIGLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN_TOWER = {
    "depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64,
    "patch_size": 4, "num_position_embeddings": 36,
}  # fmt: skip
_QWEN_IDS = {
    "vision_start_token_id": ID["<open>"], "vision_end_token_id": ID["<close>"],
    "video_token_id": ID["<video>"],
}  # fmt: skip
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
_VL = TINY | {"num_hidden_layers": 3, "rope_parameters": _ROPE | {"mrope_section": [8, 5, 3]}}
_DEEPSTACK = {**_QWEN_TOWER, "deepstack_visual_indexes": [0, 1]}
_GEMMA_IDS = {"boi_token_id": ID["<open>"], "eoi_token_id": ID["<close>"], "audio_config": None}
_GEMMA_TOWER = _SIGLIP | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 2,
    "position_embedding_size": 256,
}
_GEMMA_PIXELS = {"patch_size": 2, "max_soft_tokens": 70}


def _gemma(name, **values):
    _, _, kinds, own = MODELS[name]
    return TINY | own | {"layer_types": kinds, "num_hidden_layers": len(kinds), **values}


# By name: transformers' model class and image processor, the text and vision configs, the other settings, and
# the image processor's.
FAMILIES = {
    "smolvlm": (
        "Idefics3", "Idefics3", TINY | {"model_type": "llama"}, _SIGLIP | {"image_size": 16, "patch_size": 4},
        {"scale_factor": 2, "pad_token_id": 0},
        {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
    ),
    "qwen3.5": (
        "Qwen3_5", "Qwen2VL",
        HYBRID | {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.5}},
        _QWEN_TOWER, _QWEN_IDS, _QWEN_PIXELS,
    ),
    "qwen3-vl": ("Qwen3VL", "Qwen2VL", _VL, _DEEPSTACK, _QWEN_IDS, _QWEN_PIXELS),
    "qwen3-vl-moe": (
        "Qwen3VLMoe", "Qwen2VL", _VL | EXPERTS | {"moe_intermediate_size": 48}, _DEEPSTACK, _QWEN_IDS,
        _QWEN_PIXELS,
    ),
    "minicpm-v": (
        "MiniCPMV4_6", "MiniCPMV4_6", HYBRID | {"model_type": "qwen3_5_text"},
        _SIGLIP | {"image_size": 16, "patch_size": 2}, {"insert_layer_id": 0},
        {"patch_size": 2, "scale_resolution": 24, "max_slice_nums": 4},
    ),
    "gemma4-small": (
        "Gemma4", "Gemma4", _gemma("gemma4-small"), _GEMMA_TOWER | {"use_clipped_linears": True}, _GEMMA_IDS,
        _GEMMA_PIXELS,
    ),
    "gemma4-both-ways": (
        "Gemma4", "Gemma4", _gemma("gemma4-experts", use_bidirectional_attention="vision"),
        _GEMMA_TOWER | {"standardize": True}, _GEMMA_IDS, _GEMMA_PIXELS,
    ),
    "gemma4-unified": (
        "Gemma4Unified", "Gemma4", _gemma("gemma4-unified", use_bidirectional_attention="vision"),
        {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}, _GEMMA_IDS,
        _GEMMA_PIXELS,
    ),
}  # fmt: skip


class Seeing(NamedTuple):
    folder: Path
    oracle: Any
    processor: Any  # transformers' image processor


def tiny_vision(folder, name, seed=0, **text_values):
    family, processor, text, tower, values, settings = json.loads(json.dumps(FAMILIES[name]))
    config = getattr(transformers, f"{family}Config")(
        text_config=text | text_values, vision_config=tower, image_token_id=IMAGE, **values
    )
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if key.endswith("A_log"):
            tensor.copy_(torch.linspace(-7, -2, len(tensor)))
        elif key.endswith(("_min", "_max")):
            tensor.fill_(2 if key.endswith("_max") else -2)
        elif "norm" in key or key.endswith(("scalar", "scale")):
            tensor.uniform_(0.3, 0.9, generator=generator)
        else:
            tensor.normal_(
                0, 1.2 * tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.1, generator=generator
            )
    model.save_pretrained(folder)
    kind = (
        Idefics3ImageProcessorPil
        if name == "smolvlm"
        else getattr(transformers, f"{processor}ImageProcessorPil")
    )
    images = kind(**settings)
    images.save_pretrained(folder)

    tokenizer = Tokenizer(models.BPE(ID, []))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=MARKERS,
        chat_template=TEMPLATE.replace("MARK", "<open><image><close>" if "qwen" in name else "<image>"),
    ).save_pretrained(folder)
    return Seeing(Path(folder), model, images)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def ask(*parts):
    """A conversation of one message. Whatever is not a string is an image."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def _as_squares(patches, positions):
    """Joins 3 x 3 patches of 2 x 2 pixels, as the 12B's processor does, which needs torchvision."""
    squares, places = torch.zeros(len(patches), 70, 6, 6, 3), torch.full((len(patches), 70, 2), -1)
    for image, own in enumerate(positions.tolist()):
        columns = (max(x for x, _ in own) + 1) // 3
        for patch, (x, y) in zip(patches[image], own):
            if x >= 0:
                index, top, left = y // 3 * columns + x // 3, y % 3 * 2, x % 3 * 2
                squares[image, index, top : top + 2, left : left + 2] = patch.view(2, 2, 3)
                places[image, index, 0], places[image, index, 1] = x // 3, y // 3
    return {"pixel_values": squares.flatten(2), "image_position_ids": places}


def seen_logprobs(model, ids, images):
    """[len(ids), vocab]: row p is the distribution of the token after position p."""
    inputs = dict(model.processor(images, return_tensors="pt"))
    for name in "grids", "num_patches_per_image", "num_soft_tokens_per_image":
        inputs.pop(name, None)
    ids = torch.tensor([ids])
    if inputs.keys() & {"image_grid_thw", "image_position_ids"}:
        inputs["mm_token_type_ids"] = (ids == model.oracle.config.image_token_id).int()
    if type(model.oracle).__name__.startswith("Gemma4Unified"):
        inputs |= _as_squares(inputs["pixel_values"], inputs["image_position_ids"])
        # The masks that its generate() uses. Without them, forward() opens an image in every layer.
        embedded = model.oracle.get_input_embeddings()(ids)
        inputs["attention_mask"] = model.oracle.create_masks_for_generate(
            model.oracle.config, embedded, None, None, None, inputs["mm_token_type_ids"]
        )
    with torch.no_grad():
        return model.oracle(input_ids=ids, **inputs).logits[0].float().log_softmax(-1)


def assert_sees(model, output, images, tolerance=2e-3):
    """The output's log-probabilities are transformers', for its prompt with these images."""
    prompt, generated = output["prompt_token_ids"], output["token_ids"]
    expected = seen_logprobs(model, prompt + generated[:-1], images)[len(prompt) - 1 :]
    chosen = expected[range(len(generated)), generated]
    assert generated and (torch.tensor(output["logprobs"]) - chosen).abs().max() <= tolerance


def count_encoded(llm):
    """A list that gets an entry for each image that goes through the tower: the size of its batch."""
    tower, encoded = llm._client.executor.control.decoder.tower, []
    encode = tower.encode
    vars(tower)["encode"] = lambda images: (encoded.extend([len(images)] * len(images)), encode(images))[1]
    return encoded
