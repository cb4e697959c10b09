"""Decodes a sample's file: an image to RGB or RGBA, an .npy to one input's tensor, an .npz to several by name."""

import io
import math
import struct
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

import cv2
import numpy as np
from PIL import Image

import stages
from stages.lib.step.arrays import PARSING

MAX_PIXELS = 200_000_000
MAX_FILE_BYTES = 1 << 30
ARRAY_SUFFIXES = (".npy", ".npz")

# Pillow knows many more formats, but starts other programs to read some of them.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "TGA")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, KeyError, TypeError, struct.error)
_NUMPY_ERRORS = (
    *(ValueError, TypeError, EOFError, OSError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BITS_PER_SAMPLE, _ORIENTATION, _SAMPLES_PER_PIXEL = 258, 274, 277

if stages.OWN_PROCESS:
    Image.MAX_IMAGE_PIXELS = None
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # An export may run on OpenCV 4, which has this function elsewhere. Level 0 is silent.
    getattr(cv2.utils, "logging", cv2).setLogLevel(0)
    # Samples are spread over threads, so OpenCV's own would only compete with them.
    cv2.setNumThreads(0)


class BadSample(Exception):
    """A file that cannot serve as a sample. The message says why, without the file's name."""


@dataclass(frozen=True)
class Stored:
    """An image's pixels in the file's own type, as height x width x 3 or 4."""

    pixels: np.ndarray
    orientation: int = 1
    bits: int = 32

    @classmethod
    def of(cls, pixels: np.ndarray, orientation: int = 1, bits: int = 32) -> "Stored":
        pixels = np.nan_to_num(pixels, posinf=0, neginf=0) if pixels.dtype.kind == "f" else pixels
        return cls(np.dstack([pixels] * 3) if pixels.ndim == 2 else pixels, orientation, bits)

    @property
    def white(self) -> float:
        """Floats are usually 0-1, with highlights a little above. Much larger ones are 8-bit or 16-bit levels."""
        if self.pixels.dtype.kind != "f":
            return min(2**self.bits - 1, np.iinfo(self.pixels.dtype).max)
        return next((level for level in (1, 255) if self.pixels.max() <= 2 * level), 65535)

    def levels(self, white: float | None = None, alpha: bool = False) -> np.ndarray:
        """From 0 to 255: as uint8 from 8 bits, and from more as float32, which is neither rounded nor clipped."""
        pixels = self.pixels
        if pixels.dtype != np.uint8:
            pixels = (pixels * (255 / (white or self.white))).astype(np.float32)
        is_opaque = alpha and pixels.shape[2] == 3
        return np.dstack([pixels, np.full(pixels.shape[:2], 255, pixels.dtype)]) if is_opaque else pixels


def decode_image(content: bytes, exif: bool = True, alpha: bool = False, white: float | None = None) -> np.ndarray:
    """Height x width x 3, or with `alpha` x 4. A file with no fourth channel is opaque: that channel is 255."""
    return read_image(content, exif, alpha).levels(white, alpha)


def read_image(content: bytes, exif: bool, alpha: bool) -> Stored:
    """An animation gives its first frame."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadSample(f"it has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}")
            tags, is_gray = getattr(image, "tag_v2", {}), image.mode.startswith(("I", "F"))
            bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
            # Pillow cuts colours to 8 bits, and drops a TIFF's fourth band unless it is marked as alpha.
            is_deep = (bool(tags) and bits > 8) or any(";16" in str(tile.args) for tile in image.tile)
            is_deep |= image.format == "PPM" and any(tile.args[1:] == (65535,) for tile in image.tile if tile.args)
            has_other_band = alpha and tags.get(_SAMPLES_PER_PIXEL) == 4 and image.mode != "RGBA"
            is_cut = image.mode in ("RGB", "RGBX", "RGBA") and (is_deep or has_other_band)
            image.load()
            pixels, orientation = _decode_with_opencv(content, alpha) if is_cut else None, _orientation(image)
            if pixels is None:
                mode = "RGBA" if alpha else "RGB"
                pixels = np.asarray(image if is_gray or image.mode == mode else image.convert(mode))
            return Stored.of(turned(pixels, orientation) if exif else pixels, orientation, bits if is_gray else 32)
    except Image.UnidentifiedImageError:
        if content.startswith(_TIFF_STARTS) and (pixels := _decode_with_opencv(content, alpha)) is not None:
            return Stored.of(pixels)
        raise BadSample(_why_unidentified(content)) from None
    except Image.DecompressionBombError:
        raise BadSample("it has more pixels than this program's `PIL.Image.MAX_IMAGE_PIXELS` allows") from None
    except _PILLOW_ERRORS as error:
        raise BadSample(f"it is damaged or cut short ({error})") from None


def _orientation(image: Image.Image) -> int:
    """Damaged EXIF data counts as none, as it does in viewers. Both libraries turn a TIFF as they load it."""
    try:
        found = image.getexif().get(_ORIENTATION, 1)
    except _PILLOW_ERRORS:
        return 1
    return int(found) if found in range(1, 9) else 1


def turned(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Upright, by an EXIF orientation."""
    pixels = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    down, across = (-1 if orientation in flipped else 1 for flipped in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(pixels[::down, ::across])


def _decode_with_opencv(content: bytes, alpha: bool) -> np.ndarray | None:
    """For the files that Pillow cannot read in full."""
    try:
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error:
        return None
    if pixels is None or pixels.ndim == 2:
        return pixels
    return pixels[..., [2, 1, 0, 3] if alpha and pixels.shape[2] == 4 else [2, 1, 0]]


def _why_unidentified(content: bytes) -> str:
    if not content:
        return "it is empty"
    if content[4:8] == b"ftyp" and content[8:11] in (b"hei", b"hev", b"mif", b"msf"):
        return "it is HEIC, which edgekiln cannot read; convert it to JPEG or PNG"
    if content.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`"
    return "it is not in a format that edgekiln reads (JPEG, PNG, WebP, TIFF, BMP, GIF, PNM, AVIF, JPEG 2000, TGA)"


def is_array_file(path: str) -> bool:
    return path.lower().endswith(ARRAY_SUFFIXES)


def decode_arrays(content: bytes, finite: bool = True) -> dict[str, np.ndarray]:
    """An .npy gives one array, with an empty name. Nothing is ever unpickled."""
    try:
        if not content.startswith(b"PK"):
            with PARSING:
                return {"": _read_array(io.BytesIO(content), finite)}
        with PARSING, zipfile.ZipFile(io.BytesIO(content)) as archive:
            if not archive.namelist():
                raise BadSample("it holds no array")
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise BadSample(f"it unpacks to more than {MAX_FILE_BYTES:,} bytes")
            return {name.removesuffix(".npy"): _read_array(archive.open(name), finite) for name in archive.namelist()}
    except _NUMPY_ERRORS as error:
        raise BadSample(f"it is not a readable NumPy file ({error})") from None


def _read_array(stream: IO[bytes], finite: bool) -> np.ndarray:
    old = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
    if dtype.kind not in "biuf":
        raise BadSample(f"it holds {'pickled objects, which are never loaded' if dtype.hasobject else dtype}")
    if math.prod(shape) * dtype.itemsize > MAX_FILE_BYTES:
        raise BadSample(f"it claims the shape {shape}, which is over the limit of {MAX_FILE_BYTES:,} bytes")
    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    if finite and not np.isfinite(array).all():
        raise BadSample("it holds NaN or infinity")
    return array


def fit_to_input(array: np.ndarray, spec: Mapping[str, Any]) -> np.ndarray:
    """Converts the array to the input's type and shape. A single sample is repeated to fill the batch."""
    shape, dtype = tuple(spec["shape"]), np.dtype(spec["dtype"])
    if array.shape not in (shape, shape[1:], (1, *shape[1:])):
        raise BadSample(f"it has the shape {list(array.shape)}, and the input {spec['name']!r} takes {list(shape)}")
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
    if not (np.isfinite(cast).all() if dtype.kind == "f" else np.array_equal(cast, array)):
        raise BadSample(f"its values do not fit the input {spec['name']!r}, which takes finite {dtype}")
    return np.array(np.broadcast_to(cast, shape) if shape else cast.reshape(()), order="C")
