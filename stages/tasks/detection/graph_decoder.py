"""Decoding as ONNX nodes, for an artifact that holds its own decoder.

The layout of the outputs is worked out by the same functions that scoring uses, from the outputs for one sample.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from stages.lib.convert.compare import FLOAT, compare
from stages.lib.declare.errors import UserError
from stages.lib.declare.target import NmsSettings
from stages.lib.graph.builder import Builder
from stages.lib.graph.nodes import dtype, is_static, shape, typical_shape
from stages.lib.scoring.decoding import Arrays, Decoding
from stages.lib.scoring.maps import are_logits
from stages.tasks.detection import formats
from stages.tasks.detection.boxes import corners
from stages.tasks.detection.formats import anchor_cells, by_level, cells_for, level_cells, split_level
from stages.tasks.detection.results import Decoder
from stages.tasks.detection.settings import DetectionTask

# A box of e**8 cells is larger than any image, and the number still fits in fp16.
LARGEST_LOG_SIZE = 8.0
# For NMS, an edge counts as at most this many of the input's sides away, so that one huge box blurs no others.
FURTHEST = 16.0


@dataclass(frozen=True)
class Candidates:
    """The boxes before NMS, each with one class."""

    boxes: ir.Value
    """[N, 4]: centre x, centre y, width and height."""
    scores: ir.Value
    """[N, 1]"""
    labels: ir.Value
    """[N, 1], as int64."""
    classes: int | None
    """How many classes the model has, where its outputs show that."""


class GraphDecoder:
    def __init__(self, task: DetectionTask, size: Sequence[int], build: Builder, example: Arrays) -> None:
        """`size` is the input's height and width, and `example` holds the graph's outputs for one sample, in order."""
        self._most: int | None = None
        self._lowest: float | None = None
        decoding = Decoding(task=replace(task, score_threshold=0), size=(size[0], size[1]))
        self._decoder, self._task, self._build = Decoder(decoding), task, build
        self._values = dict(zip(example, build.editor.graph.outputs, strict=True))
        # Copies, so that each array's memory identifies its output.
        self._outputs = decoding.chosen({name: _widened(array) for name, array in example.items()})
        # Outputs that do not fit the format are reported in the same words as when scoring.
        self._decoder.rows(self._outputs)

    def decode(self, most: int | None = None, lowest: float | None = None) -> Candidates:
        """Appends the nodes. Boxes are in fractions of the input's width and height.

        Most of the time is saved by decoding only the `most` likeliest candidates, which keeps every shape fixed, or
        only those that can reach the score `lowest`.
        """
        self._most, self._lowest = most, lowest
        readers: dict[str | None, Callable[[], Candidates]] = {
            "yolov5": self._yolov5,
            "yolox": self._yolov5,
            "yolov8": self._yolov8,
            "heads": self._heads,
            "gfl": self._gfl,
            "ssd": self._detr,
            "detr": self._detr,
            "boxes": self._final_boxes,
        }
        found = readers[self._task.format]()
        boxes, scores, labels = self._shortlist(found.scores, found.boxes, found.scores, found.labels)
        height, width = self._decoder.frame
        return Candidates(self._build("Div", boxes, _floats([width, height] * 2)), scores, labels, found.classes)

    def rows(self, nms: NmsSettings, candidates: int | None = None) -> ir.Value:
        """Appends NMS too. [1, max_detections, 6]: left, top, right, bottom, score and class, padded with zeros."""
        build, most = self._build, self._task.max_detections
        found = self.decode(candidates, nms.score_threshold if self._task.runs_nms and not candidates else None)
        labels = build.cast(found.labels, np.float32)
        centres, sizes = self._columns(found.boxes, 0, 2), self._columns(found.boxes, 2, 4)
        halves = build("Mul", build("Relu", sizes), 0.5)
        edges = build("Concat", build("Sub", centres, halves), build("Add", centres, halves), axis=1)
        lowest = np.nextafter(_floats([nms.score_threshold]), np.float32(-1)).clip(0)
        if self._task.runs_nms:
            # Boxes of different classes are moved apart, so that one pass suppresses within each class.
            near = build("Clip", edges, -FURTHEST, FURTHEST)
            step = build("Mul", build.reduce("ReduceMax", build("Abs", near), [0, 1]), 2.5)
            apart = build("Add", near, build("Mul", labels, step))
            inputs = build("Reshape", apart, [1, -1, 4]), build("Reshape", found.scores, [1, 1, -1])
            chosen = build("NonMaxSuppression", *inputs, [most], _floats([max(nms.iou_threshold, 1e-6)]), lowest)
            kept = build("Gather", chosen, np.int64(2), axis=1)
        else:
            count = shape(found.scores)[0]
            best, kept = build.several(2, "TopK", build.reshape(found.scores, [count]), [min(most, count)], axis=0)
            kept = build("Where", build("Greater", best, lowest), kept, [-1])
        # The table's first row is the padding.
        padded = build("Concat", build("Add", kept, [1]), [0] * most, axis=0)
        places = build("Reshape", build("Slice", padded, [0], [most]), [1, most])
        pixels = build("Mul", edges, _floats([*self._decoder.size[::-1]] * 2))
        table = build(
            "Concat", np.zeros((1, 6), np.float32), build("Concat", pixels, found.scores, labels, axis=1), axis=0
        )
        rows = build("Gather", table, places, axis=0)
        rows.shape = ir.Shape([1, most, 6])
        return rows

    def check(self, outputs: Arrays, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> None:
        """Raises UserError unless the nodes gave what scoring decodes from the same `outputs`."""
        with np.errstate(all="ignore"):
            expected = self._decoder.rows(outputs)
        is_ranked = self._task.format == "detr" and not formats.has_best_class(self._task)
        expected = expected.best(len(scores)) if is_ranked else expected
        if expected.classes is None:
            expected = replace(
                expected, scores=expected.scores * (expected.labels != formats.background_class(self._task))
            )
        frame, scores = np.tile(self._decoder.frame[::-1], 2), scores.ravel()
        # Classes are weighted, since those of a box with a score of 0 all tie.
        meant, given = (
            {"boxes": edges.clip(0, 1), "scores": best, "classes": classes * best}
            for edges, best, classes in (
                (expected.boxes / frame, expected.scores, expected.labels),
                (corners(boxes), scores, labels.ravel()),
            )
        )
        if not all(finding.passed for finding in compare([meant], [given], FLOAT, picked=meant if is_ranked else ())):
            raise UserError(
                f"`nms`: the decoder that was written for the format {self._task.format} gives other boxes than "
                "scoring does. Set `task.bins` and `task.scores_first` if they apply, or remove `nms`."
            )

    def _yolov5(self) -> Candidates:
        build, tables = self._build, formats.without_raw_maps(self._outputs)
        rows = self._tensor(formats.rows_of(tables, self._task, 5, 0))
        if self._task.format == "yolox":
            cells = cells_for(shape(rows)[0], self._decoder.size, self._task.strides)
            rows, origins, strides = self._shortlist(self._columns(rows, 4, 5), rows, cells[:, :2], cells[:, 2:])
            centres, sizes = build("Add", self._columns(rows, 0, 2), origins), self._exp(self._columns(rows, 2, 4))
            boxes = build("Mul", build("Concat", centres, sizes, axis=1), strides)
        else:
            (rows,) = self._shortlist(self._columns(rows, 4, 5), rows)
            boxes = self._columns(rows, 0, 4)
        found = self._best_class(boxes, self._columns(rows, 5))
        return replace(found, scores=build("Mul", found.scores, self._columns(rows, 4, 5)))

    def _yolov8(self) -> Candidates:
        rows = self._tensor(formats.rows_of(self._outputs, self._task, 4, 0))
        return self._best_class(self._columns(rows, 0, 4), self._columns(rows, 4))

    def _heads(self) -> Candidates:
        build, task, size = self._build, self._task, self._decoder.size
        spread, levels = task.centre_reach, []
        for (name, array), flat in zip(self._outputs.items(), task.anchors or (), strict=True):
            anchors = _floats(flat).reshape(-1, 2)
            cells = anchor_cells(name, array, len(anchors), size, 0)
            rows = build.reshape(self._tensor(cells), [cells[..., 0].size, cells.shape[3]])
            anchor, row, column = np.indices(cells.shape[:3]).reshape(3, -1)
            stride = _floats([size[1] / cells.shape[2], size[0] / cells.shape[1]])
            starts = _floats(np.stack([column, row], axis=1) - (spread - 1) / 2) * stride
            extents = anchors[anchor] * (4 if task.style == "v5" else 1)
            rows, origins, priors = self._shortlist(self._columns(rows, 4, 5), rows, starts, extents, logits=True)
            centres = build("Add", build("Mul", build("Sigmoid", self._columns(rows, 0, 2)), stride * spread), origins)
            if task.style == "v5":
                halved = build("Sigmoid", self._columns(rows, 2, 4))
                sizes = build("Mul", build("Mul", halved, halved), priors)
            else:
                sizes = build("Mul", self._exp(self._columns(rows, 2, 4)), priors)
            found = self._best_class(build("Concat", centres, sizes, axis=1), self._columns(rows, 5), logits=True)
            levels.append(
                replace(found, scores=build("Mul", found.scores, build("Sigmoid", self._columns(rows, 4, 5))))
            )
        return self._joined(levels)

    def _gfl(self) -> Candidates:
        build, task, size, levels = self._build, self._task, self._decoder.size, []
        for count, tables in by_level(self._outputs, size, task.strides).items():
            scores, distances = split_level(tables, task)
            cells, bins = level_cells(count, size, task.strides), distances.shape[1] // 4
            table = self._tensor(scores)
            table, sides, points, strides = self._shortlist(
                build.reduce("ReduceMax", table, [1]),
                *(table, self._tensor(distances), cells[:, :2] + task.cell_offset, cells[:, 2:]),
                logits=are_logits(scores),
            )
            weights = build("Softmax", build("Reshape", sides, [-1, 4, bins]), axis=2)
            reach = build.reduce("ReduceSum", build("Mul", weights, _floats(range(bins))), [2], keepdims=0)
            before, after = self._columns(reach, 0, 2), self._columns(reach, 2, 4)
            centres = build("Add", build("Mul", build("Sub", after, before), 0.5), points)
            boxes = build("Mul", build("Concat", centres, build("Add", before, after), axis=1), strides)
            levels.append(self._best_class(boxes, table, logits=are_logits(scores)))
        return self._joined(levels)

    def _detr(self) -> Candidates:
        arrays = [self._outputs[name][0] for name in formats.detr_names(self._outputs, self._task)]
        (logits, boxes), activation = map(self._tensor, arrays), formats.activation_of(arrays[0], self._task)
        boxes = self._centres_and_sizes(boxes, formats.box_columns(self._task))
        if not formats.has_best_class(self._task):
            return self._best_pairs(boxes, logits)
        scores = self._build("Softmax", logits, axis=1) if activation == "softmax" else logits
        return self._best_class(boxes, scores, logits=activation == "sigmoid")

    def _best_pairs(self, boxes: ir.Value, logits: ir.Value) -> Candidates:
        """Each pair of a query and a class is a box of its own, so one query can give several."""
        columns = formats.object_columns(self._task, shape(logits)[1])
        logits = self._columns(logits, columns.start, columns.stop)
        build, (queries, classes) = self._build, shape(logits)
        count = min(queries * classes, max(queries, self._task.max_detections))
        best, pairs = build.several(2, "TopK", build.reshape(logits, [queries * classes]), [count], axis=0)
        query = build("Div", pairs, [classes])
        labels = self._numbered(build("Sub", pairs, build("Mul", query, [classes])), columns)
        scores = build("Sigmoid", best) if self._task.activation == "sigmoid" else best
        scores, labels = (build.reshape(each, [count, 1]) for each in (scores, labels))
        return Candidates(build("Gather", boxes, query, axis=0), scores, labels, columns.stop)

    def _final_boxes(self) -> Candidates:
        build = self._build
        table, columns, parts = formats.final_table(self._outputs, self._task, 0)
        scores = self._tensor(parts["score"].reshape(-1, 1))
        boxes = self._centres_and_sizes(self._tensor(table), columns)
        if "class" not in parts:
            return self._best_class(boxes, scores)
        labels = self._tensor(parts["class"].reshape(-1, 1), as_float=False)
        labels = build("Round", build.cast(labels, np.float32)) if dtype(labels).kind == "f" else labels
        labels = build.cast(labels, np.int64)
        if (background := formats.background_class(self._task)) is not None:
            scores = build("Where", build("Equal", labels, [background]), _floats([0]), scores)
        return Candidates(boxes, scores, labels, None)

    def _tensor(self, view: np.ndarray, as_float: bool = True) -> ir.Value:
        """The tensor that holds what a numpy view of an output holds: all of it rearranged, or a run of columns."""
        build = self._build
        name, whole = next((name, each) for name, each in self._outputs.items() if np.shares_memory(view, each))
        is_part = view.size < whole.size
        sizes = [len(view), whole.size // len(view)] if is_part else list(view.shape)
        start, order = 0, np.argsort([-stride for stride in view.strides], kind="stable").tolist()
        if is_part:
            rows_are_contiguous = view.strides[0] > view.itemsize or len(view) == 1
            order = [0, 1] if rows_are_contiguous else [1, 0]
            start = (view.ctypes.data - whole.ctypes.data) // view.itemsize // (1 if rows_are_contiguous else len(view))
        value = build.cast(self._values[name], np.float32) if as_float else self._values[name]
        value = build.transpose(build.reshape(value, [sizes[axis] for axis in order]), np.argsort(order).tolist())
        return self._columns(value, start, start + view.shape[1]) if is_part else value

    def _shortlist(self, rank: ir.Value, *tables: ir.Value | np.ndarray, logits: bool = False) -> list[ir.Value]:
        """The rows of each table that are worth decoding. No row's score can exceed its `rank`."""
        build = self._build
        values = [table if isinstance(table, ir.Value) else build.constant(table) for table in tables]
        if not is_static(rank) or (self._lowest is None and shape(rank)[0] <= (self._most or math.inf)):
            return values
        rank = build.reshape(rank, shape(rank)[:1])
        if self._lowest is None:
            _, rows = build.several(2, "TopK", rank, [int(self._most or 0)], axis=0)
        else:
            rank = build("Sigmoid", rank) if logits else rank
            # The best row always stays, since not every runtime takes an empty tensor.
            limit = build("Min", build.reduce("ReduceMax", rank, [0]), self._lowest)
            rows = build("Reshape", build("NonZero", build("GreaterOrEqual", rank, limit)), [-1])
        return [build("Gather", value, rows, axis=0) for value in values]

    def _columns(self, table: ir.Value, start: int, stop: int | None = None) -> ir.Value:
        width = typical_shape(table)[1]
        stop = width if stop is None else stop
        return table if (start, stop) == (0, width) else self._build("Slice", table, [start], [stop], [1])

    def _exp(self, logarithms: ir.Value) -> ir.Value:
        return self._build("Exp", self._build("Min", logarithms, LARGEST_LOG_SIZE))

    def _centres_and_sizes(self, table: ir.Value, columns: Sequence[str]) -> ir.Value:
        build = self._build

        def pair(*names: str) -> ir.Value:
            places = [columns.index(name) for name in names]
            return build("Concat", *(self._columns(table, place, place + 1) for place in places), axis=1)

        sizes = pair("w", "h") if "w" in columns else build("Sub", pair("x1", "y1"), pair("x0", "y0"))
        centres = pair("cx", "cy") if "cx" in columns else build("Add", pair("x0", "y0"), build("Mul", sizes, 0.5))
        return build("Concat", centres, sizes, axis=1)

    def _best_class(self, boxes: ir.Value, scores: ir.Value, logits: bool = False) -> Candidates:
        columns = formats.object_columns(self._task, typical_shape(scores)[1])
        scores = self._columns(scores, columns.start, columns.stop)
        best = self._build.reduce("ReduceMax", scores, [1])
        boxes, scores, best = self._shortlist(best, boxes, scores, best, logits=logits)
        labels = self._numbered(self._build("ArgMax", scores, axis=1), columns)
        return Candidates(boxes, self._build("Sigmoid", best) if logits else best, labels, columns.stop)

    def _numbered(self, places: ir.Value, columns: range) -> ir.Value:
        return self._build("Add", places, [columns.start]) if columns.start else places

    def _joined(self, levels: list[Candidates]) -> Candidates:
        columns = zip(*((level.boxes, level.scores, level.labels) for level in levels), strict=True)
        boxes, scores, labels = (self._build("Concat", *each, axis=0) if each[1:] else each[0] for each in columns)
        return Candidates(boxes, scores, labels, levels[0].classes)


def _floats(numbers: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.array(numbers, np.float32)


def _widened(array: np.ndarray) -> np.ndarray:
    return np.array(array, np.float32 if array.dtype.kind == "f" else array.dtype, order="C")
