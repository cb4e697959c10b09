import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from stages.lib.samples.decode import BadSample, decode_arrays, decode_image

NOISE = np.random.default_rng(0).integers(0, 256, (40, 60, 3), np.uint8)
RAMP = np.tile(np.arange(256, dtype=np.uint8), (2, 1))


def encoded(image, format, **options):
    content = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(content, format, **options)
    return content.getvalue()


def npy(array, save=np.save):
    content = io.BytesIO()
    save(content, array)
    return content.getvalue()


STORED_AS = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_all_eight_orientations_come_out_upright(orientation, format):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.ascontiguousarray(STORED_AS[orientation](NOISE))
    np.testing.assert_array_equal(decode_image(encoded(stored, format, exif=exif)), NOISE)


def test_orientation_can_be_ignored():
    exif = Image.Exif()
    exif[0x0112] = 6
    content = encoded(NOISE, "JPEG", exif=exif)
    assert (decode_image(content).shape, decode_image(content, exif=False).shape) == ((60, 40, 3), (40, 60, 3))


@pytest.mark.parametrize(
    "content",
    [
        encoded(RAMP.astype(np.uint16) * 257, "PNG"),
        encoded(RAMP.astype(np.uint16) * 257, "TIFF"),
        encoded(RAMP.astype(np.uint16) * 257, "PPM"),
        encoded(RAMP.astype(np.float32) / 255, "TIFF"),
        encoded(RAMP.astype(np.float32), "TIFF"),
        encoded(Image.fromarray(RAMP).convert("P"), "PNG"),
        encoded(Image.fromarray(RAMP).convert("LA"), "PNG"),
    ],
    ids=["png16", "tiff16", "pgm16", "float", "float-levels", "palette", "alpha"],
)
def test_a_ramp_keeps_all_its_levels(content):
    np.testing.assert_array_equal(decode_image(content), np.dstack([RAMP] * 3))


def test_cmyk_is_converted():
    pixels = decode_image(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))
    np.testing.assert_allclose(pixels[4, 4], (255, 0, 0), atol=2)


def png_claiming(width, height):
    content = encoded(RAMP, "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encoded(NOISE, "JPEG")[:1200], "damaged or cut short"),
        (b"", "empty"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not in a format"),
        (png_claiming(50_000, 50_000), "the limit is 200,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_says_why(content, expected):
    with pytest.raises(BadSample, match=expected):
        decode_image(content)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (npy(np.array([{}], object)), "pickled objects, which are never loaded"),
        (npy(np.array([{}], object), np.savez), "pickled objects, which are never loaded"),
        (npy(np.array([1, np.inf])), "NaN or infinity"),
        (npy(np.zeros(100))[:200], "not a readable NumPy file"),
        (npy(np.zeros(1)).replace(b"(1,), }         ", b"(9999999999,), }"), "over the limit"),
    ],
    ids=["pickle", "pickle-npz", "infinity", "short", "huge"],
)
def test_a_bad_array_says_why(content, expected):
    with pytest.raises(BadSample, match=expected):
        decode_arrays(content)


pytestmark = pytest.mark.filterwarnings("ignore:::PIL")
SMALL = [encoded(NOISE[:8, :8], format) for format in ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")]


@settings(max_examples=150)
@given(st.sampled_from([*SMALL, npy(RAMP), npy(RAMP, np.savez_compressed)]), st.integers(0, 140), st.binary(max_size=2))
def test_any_damage_gives_a_sample_or_a_reason(content, position, scrap):
    damaged = content[:position] + scrap + content[position + 2 :]
    try:
        assert decode_image(damaged).shape[2] == 3 if content in SMALL else decode_arrays(damaged)
    except BadSample as reason:
        assert str(reason).startswith("it")


def test_the_zoos_odd_formats_agree_with_a_second_decoder(zoo):
    files = [p for p in sorted((zoo / "data/odd_formats").rglob("*")) if p.suffix.lower() not in ("", ".txt", ".md")]
    assert len(files) > 190
    compared = 0
    for path in files:
        ours = decode_image(path.read_bytes())
        assert ours.dtype in (np.uint8, np.float32) and ours.shape[2] == 3, path.name
        ours = np.rint(ours).clip(0, 255).astype(np.uint8)
        theirs = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR_RGB)
        if theirs is not None:
            compared += 1
            with Image.open(path) as image:
                # OpenCV multiplies a TIFF's alpha in, and drops that of any other format, as we do with all.
                if (image.format, image.mode) == ("TIFF", "RGBA"):
                    ours = (ours * (np.asarray(image)[..., 3:] / 255)).astype(np.uint8)
            assert ours.shape == theirs.shape, path.name
            assert cv2.norm(ours, theirs, cv2.NORM_L1) < 2 * ours.size, path.name
    assert compared > 190
