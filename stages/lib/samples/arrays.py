"""Samples that are already tensors: .npy for one input, .npz for several, by name."""

import io
import math
import tokenize
import zipfile
import zlib
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

from stages.lib.samples.decode import MAX_FILE_BYTES, BadSample

ARRAY_SUFFIXES = (".npy", ".npz")
_DECODING_ERRORS = (
    *(ValueError, TypeError, EOFError, OSError, SyntaxError, RuntimeError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


def is_array_file(path: str) -> bool:
    return path.lower().endswith(ARRAY_SUFFIXES)


def decode_arrays(content: bytes) -> dict[str, np.ndarray]:
    """An .npy gives one array, with an empty name. Nothing is ever unpickled."""
    try:
        if not content.startswith(b"PK"):
            return {"": _read(io.BytesIO(content))}
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if not archive.namelist():
                raise BadSample("it holds no array")
            if sum(member.file_size for member in archive.infolist()) > MAX_FILE_BYTES:
                raise BadSample(f"it unpacks to more than {MAX_FILE_BYTES:,} bytes")
            return {name.removesuffix(".npy"): _read(archive.open(name)) for name in archive.namelist()}
    except _DECODING_ERRORS as error:
        raise BadSample(f"it is not a readable NumPy file ({error})") from None


def _read(stream: IO[bytes]) -> np.ndarray:
    old = np.lib.format.read_magic(stream) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(stream)
    if dtype.kind not in "biuf":
        raise BadSample(f"it holds {'pickled objects, which are never loaded' if dtype.hasobject else dtype}")
    if math.prod(shape) * dtype.itemsize > MAX_FILE_BYTES:
        raise BadSample(f"it claims the shape {shape}, which is over the limit of {MAX_FILE_BYTES:,} bytes")
    stream.seek(0)
    array = np.lib.format.read_array(stream, allow_pickle=False)
    if not np.isfinite(array).all():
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
