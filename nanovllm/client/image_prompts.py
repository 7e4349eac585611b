"""Prompts with images. Each image's one placeholder is widened to the tokens that the image takes."""

import functools
import threading
from array import array
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from nanovllm.engine.caches.image_rows import PromptImage
from nanovllm.models.vision.pictures import Picture, is_data_url
from nanovllm.models.vision.processors import Pixels, QwenGrid, Vision, new_processor
from nanovllm.options import checks
from nanovllm.step import Limits
from nanovllm.text.tokenizer import Tokenizer

MAX_IMAGES = 512  # in one prompt
LARGE_PIXELS = 25_000_000  # larger images are decoded one at a time, since each takes up to 1 GB meanwhile


def split_prompt(prompt: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """A prompt without its "multi_modal_data", and the images in that."""
    data = checks.parse("multi_modal_data", prompt.get("multi_modal_data") or {}, dict)
    for kind in data:
        checks.choice("each key of multi_modal_data", kind, ("image",))
    if not isinstance(images := data.get("image"), list | tuple):
        images = [] if images is None else [images]
    is_text = isinstance(prompt.get("prompt"), str) and "prompt_token_ids" not in prompt
    return prompt["prompt"] if is_text else prompt, list(images)


class ImagePrompts:
    """Any thread may call it. `vision` is a text if the model takes no images, and then says why."""

    def __init__(self, vision: Vision | str, tokenizer: Tokenizer, limits: Limits) -> None:
        self._vision, self._tokenizer, self._limits = vision, tokenizer, limits
        self._checked: deque[bytes] = deque(maxlen=4096)  # a chat sends its images again with each turn
        self._one_large = threading.Lock()
        if not isinstance(vision, str):
            self._processor = new_processor(vision)
            self._processor.limit(limits.max_image_tokens)
            self._tokens = functools.lru_cache(256)(functools.partial(_tokens, tokenizer))

    def read(self, sources: Sequence[Any], is_remote: bool = False) -> list[Picture]:
        """A remote caller cannot name a file. Its images are decoded now, so that an error is its reply."""
        if sources and isinstance(self._vision, str):
            raise ValueError(f"this model takes only text, and no image: {self._vision}")
        if len(sources) > MAX_IMAGES:
            raise ValueError(f"it has {len(sources)} images, and may have {MAX_IMAGES}")
        pictures = []
        for number, source in enumerate(sources):
            try:
                if is_remote and not is_data_url(source):
                    raise ValueError("it must be a data: URL, since no URL is fetched and no file is opened")
                pictures.append(picture := Picture(source))
                self._processor.shape(picture.width, picture.height)
                if is_remote and picture.key not in self._checked:
                    with self._turn_of(picture):
                        picture.decode()
                    self._checked.append(picture.key)
            except (ValueError, ArithmeticError) as error:
                raise ValueError(f"image {number}: {error}") from None
        return pictures

    def widen(self, ids: "array[int]", pictures: Sequence[Picture]) -> tuple["array[int]", list[PromptImage]]:
        """The leading images may be wide already, as in the ids of an earlier output."""
        if (own := self._tokenizer.transformers) is None:
            raise ValueError("images need a tokenizer, and this checkpoint has none")
        placeholder = self._processor.config.get("image_token_id") or own.image_token_id
        name = self._tokenizer.decode([placeholder])
        if self._tokenizer.encode(name * 2, add_special_tokens=False) != [placeholder] * 2:
            raise ValueError(f"the tokenizer lacks the placeholder of images, which is token {placeholder}")
        places = _find(ids, placeholder).tolist()
        is_whole = self._processor.attends_both_ways
        most = self._limits.max_num_batched_tokens if is_whole else self._limits.image_rows
        wide, images, used, done = array("i"), [], 0, 0  # `used` counts `places`, and `done` counts `ids`
        for number, picture in enumerate(pictures[: len(places)]):
            shape = self._processor.shape(picture.width, picture.height)
            if (count := sum(shape.runs)) > most:
                raise ValueError(f"image {number} has {count} tokens at once: raise max_num_batched_tokens")
            tokens, lead, offsets = self._tokens(self._processor.text(shape, number, name, own), placeholder)
            first = places[min(used, len(places) - 1)]
            has_enough = len(places) - used - len(offsets) >= len(pictures) - number - 1
            is_wide = has_enough and ids[max(first - lead, 0) : first - lead + len(tokens)] == tokens
            wide += ids[done : first - lead if is_wide else first]
            grid = shape.grid if isinstance(self._processor, QwenGrid) else None
            images.append(
                PromptImage(picture.key, len(wide) + lead, offsets, grid, is_whole, picture, self._pixels)
            )
            wide += tokens
            done = first - lead + len(tokens) if is_wide else first + 1
            used += len(offsets) if is_wide else 1
        if used != len(places) or len(images) < len(pictures):
            raise ValueError(f"it has {len(pictures)} images, but {len(places)} of the placeholder {name}")
        return wide + ids[done:], images

    def _pixels(self, picture: Picture) -> Pixels:
        with self._turn_of(picture):
            return self._processor.pixels(picture.decode())

    def _turn_of(self, picture: Picture) -> Any:
        return self._one_large if picture.width * picture.height > LARGE_PIXELS else nullcontext()


def _tokens(tokenizer: Tokenizer, text: str, placeholder: int) -> tuple["array[int]", int, np.ndarray]:
    """An image's ids, the number of markers before its first placeholder, and `PromptImage.offsets`."""
    ids = array("i", tokenizer.encode(text, add_special_tokens=False))
    places = _find(ids, placeholder)
    return ids, int(places[0]), places - places[0]


def _find(ids: "array[int]", id_: int) -> np.ndarray:
    return np.flatnonzero(np.frombuffer(ids, np.int32) == id_)
