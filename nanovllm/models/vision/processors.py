"""For each family: the tokens that an image of some size becomes, and the inputs that its tower takes.

A prompt's length is needed long before its pixels. So `shape` works from the size alone, by the same
functions as transformers' image processor.
"""

import copy
import math
from collections.abc import Mapping
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np

from nanovllm.models.loading.files import Files
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig

Pixels = dict[str, np.ndarray]  # the tower's arguments. "pixel_values" is uint8
_LONG_SIDE = 1 << 15  # a square of this side has as many tokens as a processor allows


class Vision(NamedTuple):
    """A checkpoint's settings for images."""

    config: dict[str, Any]  # config.json
    settings: dict[str, Any]  # of the image processor
    overrides: dict[str, Any]  # mm_processor_kwargs


class ImageShape(NamedTuple):
    runs: tuple[int, ...]  # the length of each run of placeholders. Markers stand between two runs
    grid: tuple[int, int] = (0, 0)  # rows and columns: of its tiles if it is cut up, or else of its tokens


class ImageProcessor:
    """Any thread may use it."""

    transformers_class: ClassVar[tuple[str, str]]  # its model's folder, and its name
    modules: ClassVar[tuple[str, ...]]  # those of transformers' model that make up the tower
    inputs: ClassVar[Mapping[str, int]]  # the tower's arguments, and the axis along which images are joined
    channel_axis: ClassVar[int] = 1  # the colour is the slowest index along this axis of "pixel_values"

    attends_both_ways = False  # in the decoder's window layers, a token sees the later ones of its image
    padded_tokens = 0  # the tower computes at least this many for an image

    def __init__(self, vision: Vision) -> None:
        # From its own module: in transformers 5.17, the top-level name may ask for torchvision.
        folder, class_name = self.transformers_class
        kind = getattr(
            import_module(f"transformers.models.{folder}.image_processing_pil_{folder}"), class_name
        )
        for name in vision.overrides:
            checks.choice("each key of mm_processor_kwargs", name, sorted(kind.valid_kwargs.__annotations__))
        self.vision, self.config = vision, vision.config
        self.own = kind(**copy.deepcopy(self._settings()))
        checks.choice("the image processor's do_resize", self.own.do_resize, (True,))

    def shape(self, width: int, height: int) -> ImageShape:
        raise NotImplementedError

    def text(self, shape: ImageShape, number: int, placeholder: str, tokenizer: Any) -> str:
        """What stands in place of the placeholder that the template wrote for a prompt's image `number`."""
        return placeholder * shape.runs[0]

    def limit(self, cap: int) -> int:
        """Apply the engine's default cap on an image's tokens. Returns those of a huge square image."""
        return self.padded_tokens or sum(self.shape(_LONG_SIDE, _LONG_SIDE).runs)

    def pixels(self, image: Any) -> Pixels:
        """They stay 8-bit, which takes a quarter of the memory. The device normalizes them."""
        found = self.own([image], do_rescale=False, do_normalize=False, do_pad=False)
        arrays = {name: np.asarray(found[name]) for name in self.inputs}
        return arrays | {"pixel_values": arrays["pixel_values"].astype(np.uint8, copy=False)}

    def rows(self, model: Any, **inputs: Any) -> list[Any]:
        """Run the tower. Each set of rows is one tensor, or one for each image."""
        output = model.get_image_features(**inputs, return_dict=True)
        return [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]

    def _settings(self) -> dict[str, Any]:
        return self.vision.settings | self.vision.overrides


class Idefics3Tiles(ImageProcessor):
    """SmolVLM: square tiles, row by row, and then the whole image as one more tile."""

    transformers_class = "idefics3", "Idefics3ImageProcessorPil"
    modules = "vision_model", "connector"
    inputs = {"pixel_values": 1}
    channel_axis = 2

    def shape(self, width: int, height: int) -> ImageShape:
        """The longer side is stretched to whole tiles, and the shorter follows it and is rounded up."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        side = self.own.max_image_size["longest_edge"]
        height, width = get_resize_output_image_size(np.empty((0, height, width)), self.own.size.longest_edge)
        longer, ratio, grid = math.ceil(max(width, height) / side), width / height, (0, 0)
        if self.own.do_image_splitting and longer > 1:
            shorter = math.ceil(int(longer * side / ratio if ratio >= 1 else longer * side * ratio) / side)
            grid = (shorter, longer) if ratio >= 1 else (longer, shorter)
        patches = side // self.config["vision_config"].get("patch_size", 32)  # along a tile's side
        return ImageShape(
            ((patches // self.config.get("scale_factor", 2)) ** 2,) * (math.prod(grid) + 1), grid
        )

    def text(self, shape: ImageShape, number: int, placeholder: str, tokenizer: Any) -> str:
        (rows, columns), run, edge = shape.grid, placeholder * shape.runs[0], "<fake_token_around_image>"
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return "".join(lines) + ("\n" if rows else "") + f"{edge}<global-img>{run}{edge}"

    def rows(self, model: Any, **inputs: Any) -> list[Any]:
        """get_image_features() would search for padding, and then make the host wait for the tower's end."""
        return [model.connector(model.vision_model(inputs["pixel_values"][0].to(model.dtype))[0])]


class QwenGrid(ImageProcessor):
    """The image keeps its size, so a photograph may take over 10,000 tokens."""

    transformers_class = "qwen2_vl", "Qwen2VLImageProcessorPil"
    modules = ("visual",)
    inputs = {"pixel_values": 0, "image_grid_thw": 0}

    def shape(self, width: int, height: int) -> ImageShape:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        side, size = self.own.patch_size * self.own.merge_size, self.own.size
        height, width = smart_resize(height, width, side, size["shortest_edge"], size["longest_edge"])
        return ImageShape((height * width // side**2,), (height // side, width // side))

    def limit(self, cap: int) -> int:
        size, area = self.own.size, (self.own.patch_size * self.own.merge_size) ** 2
        if not self.vision.overrides.keys() & {"max_pixels", "size"}:
            size.longest_edge = max(min(size.longest_edge, cap * area), size.shortest_edge)
        return -(-size.longest_edge // area)

    def _settings(self) -> dict[str, Any]:
        """The file's max_pixels and min_pixels would win over a `size` that the user gives."""
        stale = ("max_pixels", "min_pixels") if "size" in self.vision.overrides else ()
        return {k: v for k, v in self.vision.settings.items() if k not in stale} | self.vision.overrides


class MiniCPMSlices(ImageProcessor):
    """A thumbnail, and then the slices of a large image, row by row."""

    transformers_class = "minicpmv4_6", "MiniCPMV4_6ImageProcessorPil"
    modules = "vision_tower", "merger"
    inputs = {"pixel_values": -1, "target_sizes": 0}

    def __init__(self, vision: Vision) -> None:
        from transformers import __version__ as version

        # An older tower takes all slices to have the first one's shape, and silently gives wrong rows.
        if tuple(map(int, version.split(".")[:2])) < (5, 27):
            raise ValueError(f"MiniCPM-V's images need transformers 5.27 or later, and this is {version}")
        super().__init__(vision)
        self._sizes = self.own.scale_resolution, self.own.patch_size, self.own.downsample_mode

    def shape(self, width: int, height: int) -> ImageShape:
        own, size = self.own, (height, width)
        area = own.patch_size**2 * (4 if own.downsample_mode == "4x" else 16)  # of one token
        grid = own.get_sliced_grid(size, own.max_slice_nums, own.scale_resolution) if own.slice_mode else None
        height, width = own.find_best_resize(size, *self._sizes, allow_upscale=grid is None)
        thumbnail = height * width // area
        if grid is None:
            return ImageShape((thumbnail,))
        height, width = own.get_refine_size(size, grid, *self._sizes, allow_upscale=True)
        count = grid[0] * grid[1]
        return ImageShape((thumbnail, *[height * width // count // area] * count), (grid[0], grid[1]))

    def text(self, shape: ImageShape, number: int, placeholder: str, tokenizer: Any) -> str:
        def marked(kind: str, text: str) -> str:
            return getattr(tokenizer, f"{kind}_start_token") + text + getattr(tokenizer, f"{kind}_end_token")

        rows, columns = shape.grid
        slices = "\n".join([marked("slice", placeholder * shape.runs[-1]) * columns] * rows)
        label = marked("image_id", str(number)) if self.own.use_image_id else ""
        return label + marked("image", placeholder * shape.runs[0]) + slices

    def rows(self, model: Any, **inputs: Any) -> list[Any]:
        return super().rows(model, **inputs, downsample_mode=self.own.downsample_mode)


class GemmaGrid(ImageProcessor):
    """The image is scaled, up or down, to at most `max_soft_tokens` squares."""

    transformers_class = "gemma4", "Gemma4ImageProcessorPil"
    modules: ClassVar[tuple[str, ...]] = "vision_tower", "embed_vision"
    inputs = {"pixel_values": 0, "image_position_ids": 0}

    def __init__(self, vision: Vision) -> None:
        super().__init__(vision)
        # Its colours are interleaved, which `channel_axis` cannot say. They are all scaled alike.
        checks.choice("the image processor's do_normalize", self.own.do_normalize, (False,))
        text, self.padded_tokens = self.config["text_config"], self.own.max_soft_tokens
        self.attends_both_ways = bool(text.get("use_bidirectional_attention"))
        if self.attends_both_ways and text.get("num_kv_shared_layers"):
            raise ValueError("'use_bidirectional_attention' with 'num_kv_shared_layers' is not supported")

    def shape(self, width: int, height: int) -> ImageShape:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pooled = self.own.patch_size, self.own.pooling_kernel_size
        patches = self.own.max_soft_tokens * pooled**2
        height, width = get_aspect_ratio_preserving_size(height, width, patch, patches, pooled)
        return ImageShape((height * width // (patch * pooled) ** 2,))

    def text(self, shape: ImageShape, number: int, placeholder: str, tokenizer: Any) -> str:
        ids = [self.config["boi_token_id"], self.config["eoi_token_id"]]
        opening, closing = tokenizer.convert_ids_to_tokens(ids)
        return opening + placeholder * shape.runs[0] + closing


class GemmaSquares(GemmaGrid):
    """The 12B embeds each square whole. transformers' processor for it needs torchvision.

    It gives the same as the other sizes' does, if a square is one patch.
    """

    modules = ("embed_vision",)

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        side = settings.get("patch_size", 16) * settings.get("pooling_kernel_size", 3)
        return settings | {"patch_size": side, "pooling_kernel_size": 1}


# By config.json's model_type.
PROCESSORS: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3Tiles, "smolvlm": Idefics3Tiles, "minicpmv4_6": MiniCPMSlices,
    "gemma4": GemmaGrid, "gemma4_unified": GemmaSquares,
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], QwenGrid),
}  # fmt: skip


def read_vision(files: Files, values: dict[str, Any], options: EngineConfig) -> Vision | str:
    """A text says why the model takes no images. `values` is config.json."""
    if not values.get("vision_config"):
        return "it has no vision tower"
    if options.language_model_only:
        return "language_model_only is set"
    if (kind := str(values.get("model_type"))) not in PROCESSORS:
        return f"the vision tower of {kind} is not supported"
    try:
        combined = files.json("processor_config.json", is_optional=True)
        settings = combined.get("image_processor") or files.json("preprocessor_config.json")
    except (OSError, ValueError) as error:
        return str(error)
    return Vision(values, settings, options.mm_processor_kwargs or {})


def new_processor(vision: Vision) -> ImageProcessor:
    return PROCESSORS[vision.config["model_type"]](vision)
