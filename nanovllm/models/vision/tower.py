"""transformers' vision tower, with its weights from our name table. Every rank has all of it."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nanovllm.models.loading.names import plain_name
from nanovllm.models.loading.table import Table
from nanovllm.models.loading.tensors import META, Part
from nanovllm.models.vision.processors import ImageProcessor, Vision, new_processor


class TowerError(ValueError):
    """The tower cannot be used. The model may still run on text."""


@contextmanager
def _as_tower_error(action: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # transformers has many kinds, for settings that it does not accept
        raise TowerError(f"cannot {action} the vision tower: {error}") from error


@dataclass(frozen=True)
class Tower:
    model: Any  # transformers' whole model, of which only the tower is left
    processor: ImageProcessor
    tensors: list[Tensor]  # all of the model's, so that they are counted, and sleep with the decoder's
    scale: Tensor  # [3]: for each colour, a normalized pixel is its 8-bit value * scale + offset
    offset: Tensor

    @property
    def num_sets(self) -> int:
        """Of rows. Qwen3-VL has more than one (*deepstack*): see `PlacedRows`."""
        return 1 + len(getattr(self.model.config.vision_config, "deepstack_visual_indexes", None) or ())

    @property
    def width(self) -> int:
        """About how many values a row takes at the peak. It is made of side x side patches."""
        config = self.model.config.vision_config
        side = getattr(config, "spatial_merge_size", None) or getattr(config, "pooling_kernel_size", 4)
        return side**2 * 6 * getattr(config, "intermediate_size", 3 * config.patch_size**2)

    def encode(self, images: list[dict[str, Tensor]]) -> Tensor:
        """[rows, sets, hidden_size] for these images' `Pixels`, one image after the other."""
        processor = self.processor
        inputs = {
            name: torch.cat([image[name] for image in images], axis)
            for name, axis in processor.inputs.items()
        }
        pixels = inputs["pixel_values"]
        colours = pixels.view(*pixels.shape[: processor.channel_axis], len(self.scale), -1)
        normalized = torch.addcmul(self.offset[:, None], colours, self.scale[:, None])
        inputs["pixel_values"] = normalized.view(pixels.shape)
        with _as_tower_error("run"):
            sets = processor.rows(self.model, **inputs)
        joined = [each if isinstance(each, Tensor) else torch.cat(list(each)) for each in sets]
        return torch.stack([each.flatten(0, -2) for each in joined], 1)


@_as_tower_error("load")
def load_tower(vision: Vision, table: Table) -> Tower:
    import transformers

    processor, device = new_processor(vision), table.tensors.device
    processor.shape(640, 480)  # a wrong setting shows now, and not in the first request
    values = copy.deepcopy(vision.config)
    for unused in "quantization_config", "audio_config":
        values.pop(unused, None)
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
    with META:  # so its decoder, which is dropped, takes no memory
        model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval()
    for name, _ in list(model.named_children()):
        if name not in processor.modules:
            setattr(model, name, None)

    stored = model.state_dict()
    weights = {k: table.tensor(Part(plain_name(f"model.{k}"), tuple(v.shape))) for k, v in stored.items()}
    for prefix, module in model.named_modules():
        # No file holds some buffers, such as RoPE's frequencies. transformers computes them.
        if any(f"{prefix}.{name}" not in stored for name, _ in module.named_buffers(recurse=False)):
            module.to_empty(device=device, recurse=False)
            model._init_weights(module)
    model.load_state_dict(weights, assign=True)

    own = processor.own
    mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0.0, 1.0)
    mean, std = (torch.tensor(each, dtype=torch.float32, device=device).view(-1) for each in (mean, std))
    scale, offset = (own.rescale_factor if own.do_rescale else 1) / std, -mean / std
    tensors = [*model.requires_grad_(False).parameters(), *model.buffers()]
    return Tower(model, processor, tensors, scale, offset.expand_as(scale))
