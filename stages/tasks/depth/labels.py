"""A labelled sample gains `masks`: its distances in the model's units, as compressed float32. 0 is not scored."""

import io
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from stages.lib.declare.errors import UserError
from stages.lib.labels.common import Labels, Sample, Source
from stages.lib.labels.matching import common_ending, match_files
from stages.lib.samples.decode import MAX_FILE_BYTES, MAX_PIXELS, BadSample, decode_arrays
from stages.lib.samples.ignored import Ignored
from stages.tasks.depth.settings import DepthTask

KEY = "masks"
FORMATS = ("masks", "arrays")
MILLIMETRES = 1000
# Sensors write this where they measured nothing.
FULL_SCALE = 65535


def read(format: str, path: Path, task: DepthTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    files = source.files(".png" if format == "masks" else ".npy")
    matches = dict(sorted(match_files(files, source, common_ending(files, samples)).items()))
    units = task.label_units or (MILLIMETRES if format == "masks" else 1)

    def stored(index: int) -> bytes:
        file = matches[index]
        values = _checked(_from_png(file) if format == "masks" else _from_array(file), file, samples[index])
        distances = np.where(np.isfinite(values) & (values > 0), values / units, 0)
        np.save(content := io.BytesIO(), np.ascontiguousarray(distances, np.float32))
        return zlib.compress(content.getvalue(), 1)

    return Labels(dict.fromkeys(matches), masks=((index, stored(index)) for index in matches))


def _from_png(file: Path) -> np.ndarray:
    try:
        with Image.open(file, formats=["PNG"]) as image:
            if not image.mode.startswith("I") or image.width * image.height > MAX_PIXELS:
                raise UserError(
                    f"{file} is no 16-bit grey PNG of at most {MAX_PIXELS:,} pixels, so it may be a picture of depth. "
                    "Save the distances themselves, as 16-bit PNG or .npy files."
                )
            values = np.asarray(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UserError(f"{file} cannot be read as a PNG: {error}.") from None
    return np.where(values == FULL_SCALE, 0, values)


def _from_array(file: Path) -> np.ndarray:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise BadSample(f"it is over the limit of {MAX_FILE_BYTES:,} bytes")
        return next(iter(decode_arrays(file.read_bytes(), finite=False).values())).squeeze()
    except BadSample as reason:
        raise UserError(f"{file} cannot be read as a map of distances: {reason}.") from None


def _checked(values: np.ndarray, file: Path, sample: Sample) -> np.ndarray:
    """A depth sensor often has fewer pixels than the camera beside it, so only the proportions must agree."""
    width, height = sample.get("width", 0), sample.get("height", 0)
    if values.ndim != 2 or not width or abs(values.shape[1] * height / width - values.shape[0]) > 1:
        raise UserError(
            f"{file} has the shape {list(values.shape)}, and {sample['path']} is {height} high and {width} wide. "
            "A map needs its image's proportions. If it lies the other way up, try the other `preprocess.exif`."
        )
    return values
