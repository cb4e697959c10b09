"""`nms`: the task's decoder goes inside the artifact, after the body.

As a step, it checks the saved file's boxes against those that scoring decodes from the same network's outputs.
"""

import functools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from stages.lib.convert.proof import UNDECODED, DecodedRuns
from stages.lib.declare.deployment import ROWS
from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import task_module
from stages.lib.declare.target import NmsSettings
from stages.lib.graph.builder import Builder, Editor
from stages.lib.graph.interface import Interface
from stages.lib.graph.nodes import is_static, name_of
from stages.lib.graph.runtime import Session
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Decoding, check_names
from stages.lib.step.feedback import loops_of
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays

# How far the results may be from scoring's, where 1 has nothing in common. The first is for the mean over the samples.
# The second is for the median, since with other rounding a box near the threshold comes and goes.
SAME_BOXES, ALIKE_BOXES = 0.02, 0.3


class BuiltInDecoder:
    def __init__(self, job: Job, body: ir.Graph, interface: Interface, outputs: Sequence[Arrays]) -> None:
        """`outputs` holds what the body gives for a few samples, on which the decoder's nodes are checked."""
        self.size = _input_size(body, interface)
        check_names(job.task, [*map(name_of, body.outputs)])
        self._task, self._outputs = job.task, outputs
        self.nms = NmsSettings.from_json(job.settings["nms"])
        model = self.alone()
        decoder = self.graph_decoder(Builder(Editor(model), label="decode"))
        found = decoder.decode()
        session = Session(model, optimize=False, fetch=[*map(name_of, (found.boxes, found.scores, found.labels))])
        self.classes: int | None = found.classes
        """How many the model has, where its outputs show that."""
        self.highest_class = 0
        for each in outputs:
            boxes, scores, labels = session.run(each).values()
            decoder.check(each, boxes, scores, labels)
            self.highest_class = max(self.highest_class, int(labels.max()))

    @property
    def rows(self) -> int:
        """The most boxes that it gives."""
        return int(self._task.to_json()["max_detections"])

    def alone(self) -> ir.Model:
        """A model that only passes the body's outputs on."""
        values = [
            ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape) for name, array in self._outputs[0].items()
        ]
        return ir.Model(ir.Graph(values, values, nodes=[], opset_imports={"": 17}, name="decoder"), ir_version=8)

    def graph_decoder(self, build: Builder) -> Any:
        """The task's `GraphDecoder`, which reads the outputs of the model that `build` adds to."""
        kind = task_module(self._task.type, "graph_decoder").GraphDecoder
        return kind(self._task, self.size, build, self._outputs[0])

    def candidates_needed(self, outputs: Iterable[Arrays], counts: Sequence[int]) -> int:
        """The least of these rising counts of candidates that gives the same boxes as the last, for every sample."""

        @functools.lru_cache(2)
        def decoding(count: int) -> Session:
            rows = self.graph_decoder(Builder(Editor(model := self.alone()))).rows(self.nms, count)
            return Session(model, optimize=False, fetch=[name_of(rows)])

        def scores(count: int, sample: Arrays) -> np.ndarray:
            (rows,) = decoding(count).run(sample).values()
            return rows[..., 4]

        place = 0
        for sample in outputs:
            meant = scores(counts[-1], sample)
            while not np.allclose(scores(counts[place], sample), meant, rtol=1e-5, atol=0, equal_nan=True):
                place += 1
        return counts[place]

    def added_to(self, model: ir.Model) -> ir.Model:
        """Changes the model, which then has one output, `ROWS`."""
        editor = Editor(model)
        rows = self.graph_decoder(Builder(editor, label="decode")).rows(self.nms)
        if taken := ir.convenience.create_value_mapping(model.graph).get(ROWS):
            if taken.is_graph_input():
                raise UserError(f"`nms` names its output {ROWS!r}, and so is an input named. Rename that input.")
            taken.name = editor.fresh(ROWS)
        rows.name, model.graph.outputs[:] = ROWS, [rows]
        editor.tidy()
        return model


def _input_size(body: ir.Graph, interface: Interface) -> list[int]:
    if (image := interface["image"]) is None:
        raise UserError("`nms` needs a model that takes an image. Set `preprocess.layout`, or remove `nms`.")
    if interface["batch"] != 1:
        raise UserError(f"`nms` takes one image at a time, and the model has a batch of {interface['batch']}.")
    if loops := loops_of(interface["inputs"]):
        raise UserError(f"`nms` gives boxes alone, and the input {next(iter(loops))!r} needs an output. Remove `nms`.")
    if changing := next((value for value in body.outputs if not is_static(value)), None):
        raise UserError(
            f"`nms`: the size of the output {changing.name!r} depends on the image, as it does after the model's own "
            "NMS. Export the model without that step."
        )
    return list(image["size"])


def main(job: Job) -> None:
    height, width = read_json(job.graph_folder / "interface.json")["image"]["size"]
    decoding = Decoding(task=replace(job.task, **job.settings["nms"]), size=(height, width))
    module, runs = task_module(job.task.type, "results"), DecodedRuns(job.work).read()

    def results(outputs: Sequence[Arrays]) -> list[Any]:
        return [module.results(each, Geometry(width, height), decoding) for each in outputs]

    expected = results(runs.pop(UNDECODED)[0])
    for label, (outputs, is_rounded) in runs.items():
        distances = [*map(module.distance, expected, results(outputs))]
        distance, limit = (
            (statistics.median(distances), ALIKE_BOXES) if is_rounded else (np.mean(distances), SAME_BOXES)
        )
        if not distance <= limit:
            raise UserError(
                f"`nms`: {label} gives other boxes than scoring decodes from the same network. They are {distance:.2g} "
                f"apart, where 1 has nothing in common and the limit is {limit:g}. Nothing was built. Remove `nms`, "
                "and decode in the application."
            )
