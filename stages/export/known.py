"""The known input. It is drawn here from seeded random shapes, so that none of the user's images leaves in an export.

A detector finds nothing in most such images, and a check on those would pass a runtime that finds nothing at all. So
the shapes are changed one at a time, and each change that makes the model more confident is kept (hill climbing).

As a step, this writes what the target's own predicting step reads: the known input, and then copies of it with a
little noise. Those make an INT8 network round otherwise, as another CPU does, and so show how far a sound run strays.
"""

import functools
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from PIL import Image, ImageDraw

from stages.export.device.model import Processing
from stages.export.manifest import load_exported, processing_entries
from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module
from stages.lib.graph import io
from stages.lib.graph.interface import constant_feeds, probe_feeds
from stages.lib.graph.runtime import Session
from stages.lib.graph.session import Chain
from stages.lib.samples.clips import read_frame
from stages.lib.samples.decode import is_array_file
from stages.lib.samples.feeder import Sample
from stages.lib.samples.functions import RefusedRead
from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import FRAME, read_json
from stages.lib.step.job import Job

FOLDER = "known"
# Not square, and no common input size, so that a port's resizing and padding are put to the test.
HEIGHT, WIDTH = 300, 400
NOISY_COPIES = 7
# The search for a telling image stops at this many multiplications, which is some ten seconds on one core.
SEARCH_BUDGET, FEWEST_TRIES, MOST_TRIES = 3e11, 8, 400
SHAPES = 24
CONFIDENT = 0.7
# A model that gives the same for this many drawings will not be moved by more.
UNMOVED = 16
DITHERED_SHARE = 0.1


def main(job: Job) -> None:
    processing = processing_of(job, processing_entries(job))
    _write_input(job, processing)
    provenance, chain = read_json(job.artifact_folder / "provenance.json"), Chain.load(job.artifact_folder)
    for index, sample in enumerate(known_samples(job, processing)):
        SampleStore(job.work).write("inputs", index, chain.before(sample.feeds) | processing.pixels(sample, provenance))


def processing_of(job: Job, entries: Mapping[str, Any]) -> Processing:
    return Processing(entries, functools.partial(load_exported, job))


def known_samples(job: Job, processing: Processing) -> Iterator[Sample]:
    """The input that this step wrote, and then its noisy copies."""
    files = sorted((job.work / FOLDER).iterdir(), key=lambda file: (len(file.name), file.name))
    yield (sample := processing.load_files(files))
    constants = constant_feeds(read_json(job.graph_folder / "interface.json"))
    for seed in range(NOISY_COPIES):
        if is_array_file(sample.name):
            yield replace(sample, feeds={name: dithered(each, seed) for name, each in sample.feeds.items()} | constants)
        else:
            yield processing.load_frames([dithered(np.asarray(Image.open(file)), seed) for file in files])


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    """An .npz file. numpy's own writer takes the names as keyword arguments, and so refuses some."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def _write_input(job: Job, processing: Processing) -> None:
    """input.png, input2.png and so on or, where the model cannot be fed those, input.npz."""
    (folder := job.work / FOLDER).mkdir()
    size, channels = _size(job), max(3, job.preprocess.channels)
    first, *others = (
        Drawing.random(np.random.default_rng(seed), channels) for seed in range(len(processing.image_names))
    )
    paired = [each.pixels(*size) for each in others]

    def fed(drawing: Drawing) -> Sample:
        return processing.load_frames([drawing.pixels(*size), *paired])

    try:
        fed(first)
    except RefusedRead:
        raise
    except UserError:
        write_arrays(folder / "input.npz", probe_feeds(read_json(job.graph_folder / "interface.json")))
        return
    if rate := getattr(task_module(job.task.type, "results"), "confidence", None):
        model = io.load(job.graph_folder / "model.onnx")
        session, tries = Session(model), int(np.clip(SEARCH_BUDGET / _multiplications(model), FEWEST_TRIES, MOST_TRIES))

        def confidence(drawing: Drawing) -> float:
            sample = fed(drawing)
            return float(rate(processing.for_decoder(session.run(sample.feeds)), processing.for_checking()))

        first = most_telling(first, confidence, tries)
    for index, pixels in enumerate([first.pixels(*size), *paired]):
        Image.fromarray(pixels).save(folder / f"input{index + 1 if index else ''}.png")


def _multiplications(model: ir.Model) -> int:
    """Roughly, with a hundred for each value that a layer writes."""

    def sides(value: ir.Value | None) -> list[int]:
        return [side if isinstance(side, int) else 1 for side in (value and value.shape) or ()]

    def for_each_output(node: ir.Node) -> int:
        if node.op_type in ("Conv", "ConvTranspose"):
            return 100 + math.prod(sides(node.inputs[1])[1:])
        return 100 + math.prod(sides(node.inputs[0])[-1:]) if node.op_type in ("MatMul", "Gemm") else 0

    return 1 + sum(math.prod(sides(node.outputs[0])) * for_each_output(node) for node in model.graph)


def _size(job: Job) -> tuple[int, int]:
    """The user's own preprocessing may take only images of the size that it was written for."""
    holdout = read_json(job.plan_folder / "holdout.json")
    first = holdout["samples"][0]
    if not job.preprocess.function or holdout["synthetic"] or is_array_file(first["path"]):
        return HEIGHT, WIDTH
    return read_frame(first, job.preprocess.exif).shape[:2] if FRAME in first else (first["height"], first["width"])


@dataclass(frozen=True)
class Drawing:
    """A smooth background of 3 x 4 colours. A shape is a row of x, y, two radii, its kind and its colour, in 0-1."""

    colours: np.ndarray
    shapes: np.ndarray

    @classmethod
    def random(cls, random: np.random.Generator, channels: int) -> "Drawing":
        return cls(random.integers(0, 256, (3, 4, channels), np.uint8), random.random((SHAPES, 5 + channels)))

    def changed(self, random: np.random.Generator) -> "Drawing":
        colours, shapes = self.colours.copy(), self.shapes.copy()
        colours[random.integers(3), random.integers(4)] = random.integers(0, 256, colours.shape[2])
        for row in random.integers(SHAPES, size=2):
            step = random.choice([0.05, 0.2, 1.0])
            shapes[row] = (shapes[row] + random.normal(0, step, shapes.shape[1])) % 1
        return replace(self, shapes=shapes, colours=colours if random.random() < 0.3 else self.colours)

    def pixels(self, height: int, width: int) -> np.ndarray:
        image = Image.fromarray(self.colours).resize((width, height), Image.Resampling.BICUBIC)
        draw = ImageDraw.Draw(image)
        for shape in self.shapes:
            centre, reach = shape[:2], 0.02 + 0.3 * shape[2:4] ** 2
            box = (np.concatenate([centre - reach, centre + reach]) * [width, height, width, height]).round().tolist()
            (draw.ellipse if shape[4] < 0.7 else draw.rectangle)(box, tuple((shape[5:] * 256).astype(int).tolist()))
        return np.asarray(image)


def most_telling(start: Drawing, confidence: Callable[[Drawing], float], tries: int) -> Drawing:
    """`confidence` is from 0 to 1. The first tries are whole new drawings, and the others are changes to the best."""
    random = np.random.default_rng(0)

    def rated(drawing: Drawing) -> float:
        # Rounded, so that the last bit of a float kernel seldom decides.
        return float(f"{confidence(drawing):.3g}")

    best, highest, has_moved = start, rated(start), False
    for done in range(tries):
        if highest >= CONFIDENT or (done == UNMOVED and not has_moved):
            break
        is_new = done < max(tries // 8, UNMOVED // 2)
        drawing = Drawing.random(random, start.colours.shape[2]) if is_new else best.changed(random)
        rating = rated(drawing)
        has_moved |= rating != highest
        if rating > highest:
            best, highest = drawing, rating
    return best


def dithered(values: np.ndarray, seed: int) -> np.ndarray:
    """Pixels or floats, a few of which are moved by one level of 255. Other arrays stay as they are."""
    random = np.random.default_rng(seed)
    steps = random.choice([-1, 0, 1], values.shape, p=[DITHERED_SHARE / 2, 1 - DITHERED_SHARE, DITHERED_SHARE / 2])
    if values.dtype == np.uint8:
        return (values + steps).clip(0, 255).astype(np.uint8)
    if values.dtype.kind != "f" or not values.size:
        return values
    low, high = values.min(), values.max()
    return np.asarray((values + steps * (high - low) / 255).clip(low, high), values.dtype)
