"""The known input and its outputs. The input is drawn here, so that none of the user's images leaves in an export.

As a step, this writes what the target's own predicting step reads.
"""

import functools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from stages.export.device.model import Processing
from stages.export.functions import load_exported
from stages.export.manifest import processing_entries
from stages.lib.core.errors import UserError
from stages.lib.core.files import checked_bytes, read_json
from stages.lib.core.job import Job, run
from stages.lib.graph.chain import Chain
from stages.lib.graph.probes import probe_feeds
from stages.lib.samples.arrays import is_array_file
from stages.lib.samples.decode import decode_image
from stages.lib.samples.functions import RefusedRead
from stages.lib.samples.samples import Sample
from stages.lib.scoring.store import SampleStore

# Not square, and no common input size, so that a port's resizing and padding are put to the test.
HEIGHT, WIDTH = 300, 400
SHAPES = 24


def main(job: Job) -> None:
    processing = processing_of(job, processing_entries(job))
    sample = known_input(job, processing, job.work)
    pixels = processing.pixels(sample, read_json(job.artifact_folder / "provenance.json"))
    SampleStore(job.work).write("inputs", 0, Chain.load(job.artifact_folder).before(sample.feeds) | pixels)


def processing_of(job: Job, entries: Mapping[str, Any]) -> Processing:
    return Processing(entries, functools.partial(load_exported, job))


def known_input(job: Job, processing: Processing, folder: Path) -> Sample:
    """Writes input.png, input2.png and so on or, where the model cannot be fed those, input.npz."""
    pictures = [folder / f"input{index + 1 if index else ''}.png" for index in range(len(processing.image_names))]
    arrays, size = folder / "input.npz", _size(job)
    for index, picture in enumerate(pictures):
        _drawing(*size, max(3, job.preprocess.channels), index).save(picture)
    try:
        return processing.load_files(pictures)
    except RefusedRead:
        raise
    except UserError:
        for picture in pictures:
            picture.unlink()
    write_arrays(arrays, probe_feeds(read_json(job.graph_folder / "interface.json")))
    return processing.load_files([arrays])


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """An .npz file. numpy's own writer takes the names as keyword arguments, and so refuses some."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def _size(job: Job) -> tuple[int, int]:
    """The user's own preprocessing may take only images of the size that it was written for."""
    holdout = read_json(job.plan_folder / "holdout.json")
    first = holdout["samples"][0]
    if not job.preprocess.function or holdout["synthetic"] or is_array_file(first["path"]):
        return HEIGHT, WIDTH
    height, width, _ = decode_image(checked_bytes(first), job.preprocess.exif).shape
    return height, width


def _drawing(height: int, width: int, channels: int, seed: int) -> Image.Image:
    random = np.random.default_rng(seed)
    colours = random.integers(0, 256, (3, 4, channels), np.uint8)
    image = Image.fromarray(colours).resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    for index in range(SHAPES):
        centre, reach = random.random(2), random.uniform(0.02, 0.15, 2)
        box = (np.concatenate([centre - reach, centre + reach]) * [width, height, width, height]).round().tolist()
        (draw.ellipse if index % 2 else draw.rectangle)(box, tuple(random.integers(0, 256, channels).tolist()))
    return image


if __name__ == "__main__":
    run(main)
