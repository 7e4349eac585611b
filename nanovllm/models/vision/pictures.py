"""An image as a caller gives it. Only its header is read at first, so a job may name any number of files."""

import base64
import hashlib
import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from nanovllm.options import checks

MAX_BYTES = 128 << 20
MAX_PIXELS = 80_000_000
# Pillow knows many more. One of them, EPS, is a program, which it would run.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"
# What each EXIF orientation asks for. From 5 on, width and height change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT, 3: Image.Transpose.ROTATE_180, 4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE, 6: Image.Transpose.ROTATE_270, 7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}  # fmt: skip


def is_data_url(source: Any) -> bool:
    return isinstance(source, str) and source[:5].lower() == "data:"


class Picture:
    """`source` is a PIL image, a file's bytes, a data: URL or a path. What is wrong is a ValueError."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, str) and source.lower().startswith(("http:", "https:", "file:")):
            raise ValueError("a URL is never fetched: give the image itself, as in a data: URL")
        is_path = isinstance(source, str | os.PathLike) and not is_data_url(source)
        self._source = Path(os.path.expanduser(source)).absolute() if is_path else source
        with self._opened() as (image, self.key):
            orientation = _orientation(image)
            self._turn = _TURNS.get(orientation)
            self.width, self.height = image.size[:: -1 if orientation in (5, 6, 7, 8) else 1]
        self.key += bytes([0 if self._turn is None else 1 + self._turn])

    @property
    def num_bytes(self) -> int:
        """That it keeps alive."""
        if isinstance(self._source, Image.Image):
            return 4 * self.width * self.height
        return 0 if isinstance(self._source, Path) else len(self._source)

    def detach(self) -> None:
        """Let the caller change its PIL image, as a loop over the pages of a TIFF does."""
        if isinstance(self._source, Image.Image):
            self._source = self._source.copy()

    def decode(self) -> Image.Image:
        """What a viewer shows, in RGB and on white. Of an animation, that is the first frame."""
        with self._opened() as (image, key):
            if not self.key.startswith(key):
                raise ValueError("it has changed since the request was made")
            if image.mode.startswith(("I", "F")):  # convert() would clip these at 255
                image = _to_8_bits(image)
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("RGB")
            return image if self._turn is None else image.transpose(self._turn)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Image.Image, bytes]]:
        """The image, and a hash of its content."""
        try:
            if isinstance(image := self._source, Image.Image):
                _check_size(image)
                digest = hashlib.sha256(image.tobytes())
                colors = image.getpalette("RGBA"), image.info.get("transparency")
                digest.update(repr((image.mode, image.size, colors)).encode())
            else:
                digest = hashlib.sha256(data := self._read())
                Image.init()
                image = Image.open(
                    io.BytesIO(data), formats=[each for each in _FORMATS if each in Image.OPEN]
                )
                _check_size(image)
            yield image, digest.digest()
        except Exception as error:  # each of Pillow's decoders has its own kinds
            is_unknown = isinstance(error, UnidentifiedImageError)
            cause = f"it is none of {', '.join(_FORMATS)}" if is_unknown else error
            name = f" {self._source}" if isinstance(self._source, Path) else ""
            raise ValueError(f"cannot read the image{name[:300]}: {cause}") from None

    def _read(self) -> bytes:
        source = self._source
        if isinstance(source, Path):
            if not source.is_file():
                raise ValueError("there is no such file")
            _check_bytes(source.stat().st_size)
            return source.read_bytes()
        if is_data_url(source):
            header, _, text = source.partition(",")
            if not header.lower().endswith(";base64"):
                raise ValueError("a data: URL must have the form data:TYPE;base64,DATA")
            _check_bytes(len(text) * 3 // 4)
            return base64.b64decode(text + "==", altchars=b"-_")  # with or without padding, in both alphabets
        if not isinstance(source, bytes | bytearray):
            raise checks.refuse("it", "a PIL image, bytes, a path or a data: URL", type(source))
        _check_bytes(len(source))
        return bytes(source)


def _orientation(image: Image.Image) -> Any:
    """Pillow turns a TIFF by itself. A viewer ignores damaged EXIF data."""
    try:  # PNG's own getexif() would decode the pixels
        return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):
        return 1


def _to_8_bits(grey: Image.Image) -> Image.Image:
    """32-bit levels do not say which of them is white. It is 1, 255 or 65,535, and a few may lie above it."""
    levels = np.asarray(grey, np.float32)
    whites = () if grey.mode.startswith("I;16") else (1, 255)
    white = next((each for each in whites if np.nanmax(levels) <= 2 * each), 65_535)
    levels = np.where(levels == grey.info.get("transparency"), 255, levels * (255 / white))
    return Image.fromarray(levels.round().clip(0, 255).astype(np.uint8))


def _check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")


def _check_size(image: Image.Image) -> None:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, and may have 1 to {MAX_PIXELS:,}")
