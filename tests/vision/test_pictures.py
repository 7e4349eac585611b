"""Pictures as cameras and editors save them, against what a viewer shows."""

import base64
import io
import random

import numpy as np
import pytest
from PIL import Image, ImageOps

from nanovllm.models.vision import pictures
from nanovllm.models.vision.pictures import Picture

COLOUR, WHITE = (204, 102, 51), (255, 255, 255)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def with_palette(*colours):
    image = halves("P", 0, 1)
    image.putpalette([value for colour in colours for value in colour])
    return image


GREY, PLAIN = (102,) * 3, halves("RGB", COLOUR, WHITE)
FILES = {
    "RGBA": (saved(halves("RGBA", (*COLOUR, 255), (0, 0, 0, 0))), COLOUR),
    "half transparent": (saved(halves("RGBA", (0, 0, 0, 153), (9, 9, 9, 0)), "WEBP", lossless=True), GREY),
    "LA": (saved(halves("LA", (102, 255), (0, 0))), GREY),
    "palette": (saved(with_palette(COLOUR, (0, 0, 0)), transparency=1), COLOUR),
    "animation": (saved(PLAIN, "GIF", save_all=True, append_images=[halves("RGB", GREY, GREY)]), COLOUR),
    "colour key": (saved(halves("RGB", COLOUR, (1, 2, 3)), transparency=(1, 2, 3)), COLOUR),
    "CMYK": (saved(halves("CMYK", (51, 153, 204, 0), (0, 0, 0, 0)), "JPEG", quality=100), COLOUR),
    "16-bit": (saved(halves("I;16", 102 * 257, 65535)), GREY),
    "16-bit TIFF": (saved(halves("I;16B", 102 * 257, 65535), "TIFF"), GREY),
    "float": (saved(halves("F", 0.4, 1.0), "TIFF"), GREY),
    "float to 255": (saved(halves("F", 102, 255), "TIFF"), GREY),
    "32-bit to 255": (saved(halves("I", 102, 255), "TIFF"), GREY),
    "16-bit PGM": (saved(halves("I", 102 * 257, 65535), "PPM"), GREY),
    "16-bit colour key": (saved(halves("I;16", 102 * 257, 7), transparency=7), GREY),
    "damaged EXIF": (saved(PLAIN, exif=b"Exif\0\0damaged!"), COLOUR),
    "short EXIF": (saved(PLAIN, "WEBP", lossless=True, exif=b"MM\0*"), COLOUR),
    "fax": (saved(halves("1", 0, 1), "TIFF", compression="group4"), (0, 0, 0)),
    "BMP": (saved(PLAIN, "BMP"), COLOUR),
}


@pytest.mark.parametrize("name", FILES)
def test_every_mode_looks_as_in_a_viewer(name):
    data, left = FILES[name]
    for source in data, Image.open(io.BytesIO(data)):
        shown = np.asarray(Picture(source).decode(), int)
        assert np.abs(shown - np.asarray(halves("RGB", left, WHITE))).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_is_known_from_the_header(kind):
    image, keys = halves("RGB", COLOUR, WHITE), set()
    image.paste(GREY, (0, 0, 8, 8))
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = saved(image, kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        assert expected.size == ((32, 16) if orientation < 5 else (16, 32))
        for picture in Picture(data), Picture(Image.open(io.BytesIO(data))):
            picture.detach()
            assert (picture.width, picture.height) == expected.size
            assert picture.decode().tobytes() == expected.tobytes()
            keys.add(picture.key)
    assert len(keys) == 16


def test_a_key_is_of_the_content(tmp_path):
    (path := tmp_path / "naïve 图.png").write_bytes(data := saved(PLAIN))
    url = data_url(data)
    wrapped = url[:30] + "\r\n" + url[30:].rstrip("=")
    assert len({Picture(each).key for each in (data, bytearray(data), path, str(path), url, wrapped)}) == 1
    assert Picture(with_palette(COLOUR, WHITE)).key != Picture(with_palette(GREY, WHITE)).key
    picture = Picture(path)
    path.write_bytes(saved(halves("RGB", GREY, WHITE)))
    with pytest.raises(ValueError, match="has changed"):
        picture.decode()


def test_what_is_no_image_is_refused_by_its_cause(tmp_path, monkeypatch):
    huge = saved(Image.new("1", (9000, 9000)))
    monkeypatch.setattr(pictures, "MAX_BYTES", len(huge))
    (tmp_path / "long.png").write_bytes(huge + b"!")
    for source, cause in [
        (huge, "9000 x 9000 pixels"),
        (tmp_path / "long.png", "long.png: it is larger"),
        (data_url(huge * 2), "it is larger"),
        (tmp_path, "no such file"),
        (b"", "none of JPEG"),
        (saved(PLAIN, "EPS"), "none of JPEG"),
        ("data:image/svg+xml,<svg/>", "base64"),
        ("https://example.invalid/a.png", "never fetched"),
        (np.zeros((4, 4, 3)), "a PIL image"),
        (Image.new("RGB", (0, 4)), "0 x 4 pixels"),
    ]:
        with pytest.raises(ValueError, match=cause):
            Picture(source)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_decodes_to_its_stated_size_or_is_refused():
    rng, outcomes = random.Random(0), set()
    for data, _ in [*FILES.values()] * 17:
        damaged = bytearray(data[: rng.choice([len(data), rng.randrange(1, len(data))])])
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        try:
            picture = Picture(damaged)
            outcomes.add(picture.decode().size == (picture.width, picture.height))
        except ValueError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
