"""For each task, a tiny model that really reads its pixels, with pictures and labels that it gets right.

A picture is a dark grid with some cells in red, green or blue. Those colours are the classes.
"""

import json
from dataclasses import dataclass

import numpy as np
import onnx
from PIL import Image

from tests.support.models import parse

CELL, COLOURS, HOLDOUT = 8, ("red", "green", "blue"), 48
POINTS = np.random.default_rng(0).uniform(1, CELL - 1, (17, 2))
# For `depth`, every cell has a colour, which gives its distance.
FARTHEST, NEARER = 12, np.array([10, 8, 5])


@dataclass(frozen=True)
class Flaws:
    """What is wrong with a model's weights."""

    order: tuple[int, ...] = (0, 1, 2)
    """The colour that each class responds to."""
    gains: tuple[float, ...] = (1, 1, 1)
    scramble: float = 0.0
    """How much of the last layer is replaced by random weights."""
    mirrored: bool = False
    score_scale: float = 1.0
    box_scale: float = 1.0


def shape_of(task):
    return (2 * CELL, 8 * CELL) if task == "text" else (8 * CELL, 8 * CELL)


def objects(task, index):
    """The row, column and class of each coloured cell. A line of text has a letter in every second column."""
    random = np.random.default_rng(index)
    if task == "text":
        return [(0, 2 * place, int(random.integers(3))) for place in range(random.integers(2, 5))]
    if task == "depth":
        return [(row, column, int(random.integers(3))) for row, column in np.ndindex(8, 8)]
    rows = random.permutation(8)[: {"classification": 1, "multilabel": 1 + index % 2}.get(task, 3)]
    return [(int(row), int(random.integers(8)), (index + at) % 3) for at, row in enumerate(rows)]


def write_pictures(task, folder, indices):
    folder.mkdir(parents=True)
    for index in indices:
        random = np.random.default_rng(index)
        pixels = random.integers(10, 30, (*shape_of(task), 3))
        for row, column, colour in objects(task, index):
            rows = np.s_[:] if task == "text" else np.s_[row * CELL : (row + 1) * CELL]
            pixels[rows, column * CELL : (column + 1) * CELL, colour] = random.integers(170, 250)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")


def write_labels(task, folder, indices, shift=0):
    """Gives the file, or None for a task that takes none. With `shift`, every second picture gets another's labels."""
    found = {index: objects(task, index + shift * (index % 2)) for index in indices}
    if task in ("classification", "text"):
        say = (lambda cells: "".join("abc"[cell[2]] for cell in cells)) if task == "text" else lambda cells: cells[0][2]
        (folder / "labels.csv").write_text("".join(f"{index}.png,{say(cells)}\n" for index, cells in found.items()))
        return folder / "labels.csv"
    if task == "multilabel":
        rows = [f"{index}.png,{' '.join(str(cell[2]) for cell in cells)}\n" for index, cells in found.items()]
        (folder / "labels.csv").write_text("".join(["file,tags\n", *rows]))
        return folder / "labels.csv"
    if task == "depth":
        (folder / "labels").mkdir(exist_ok=True)
        for index, cells in found.items():
            metres = FARTHEST - NEARER[[cell[2] for cell in cells]].reshape(8, 8)
            np.save(folder / f"labels/{index}.npy", np.kron(metres, np.ones((CELL, CELL), "f4")))
        return folder / "labels"
    if task not in ("detection", "instances", "pose", "segmentation"):
        return None
    names, annotations = COLOURS[:1] if task == "pose" else COLOURS, []
    for index, (row, column, colour) in ((index, cell) for index, cells in found.items() for cell in cells):
        x, y = column * CELL, row * CELL
        entry = {"image_id": index, "category_id": 1 + colour % len(names), "bbox": [x, y, CELL, CELL], "area": CELL**2}
        entry["segmentation"] = [[x, y, x + CELL, y, x + CELL, y + CELL, x, y + CELL]]
        if task == "pose":
            entry["keypoints"] = np.column_stack([POINTS + np.array([x, y]), np.full(17, 2)]).ravel().tolist()
        annotations.append(entry)
    document = {
        "images": [{"id": index, "file_name": f"{index}.png"} for index in indices],
        "annotations": annotations,
        "categories": [{"id": 1 + index, "name": name} for index, name in enumerate(names)],
    }
    (folder / "labels.json").write_text(json.dumps(document))
    return folder / "labels.json"


# `seen` is a logit for each colour. It is high only for pixels from 0 to 1, so the preprocessing matters.
TRUNK = """
    turned = Gather <axis = 3> (pixels, columns)
    pooled = AveragePool <kernel_shape = [{0}, {1}], strides = [{0}, {1}]> (turned)
    linear = Conv(pooled, w1, b1)
    hidden = Relu(linear)
    seen = Conv(hidden, w2, b2)
"""
ROWS = """
    flat = Reshape(seen, by_cell)
    {}
    sure = Sigmoid(best)
    scores = Mul(sure, score_scale)
    rows = Concat <axis = 1> (boxes, scores{})
"""
HEADS = {
    "classification": ("float[1, 3] logits", "top = GlobalMaxPool(seen)  logits = Flatten(top)"),
    "multilabel": ("float[1, 3] tags", "top = GlobalMaxPool(seen)  logits = Flatten(top)  tags = Sigmoid(logits)"),
    "depth": (
        "float[1, 64, 64] depth",
        "sure = Sigmoid(seen)  metres = Conv(sure, to_metres, farthest)  depth = Reshape(metres, as_map)",
    ),
    "detection": ("float[1, 7, 64] rows", ROWS.format("best = Identity(flat)", "")),
    "instances": (
        "float[1, 9, 64] rows, float[1, 2, 64, 64] prototypes",
        ROWS.format("best = Identity(flat)", ", coefficients") + "prototypes = Conv(turned, to_masks, mask_bias)",
    ),
    "pose": ("float[1, 56, 64] rows", ROWS.format("best = ReduceMax <axes = [1]> (flat)", ", keypoints")),
    "segmentation": ("float[1, 4, 64, 64] maps", "maps = Conv(seen, with_background)"),
    "text": (
        "float[1, 8, 5] steps",
        "all = Conv(seen, with_blank, blank_bias)  line = Reshape(all, by_step)"
        "  steps = Transpose <perm = [0, 2, 1]> (line)",
    ),
    "embedding": (
        "float[1, 64] embedding",
        "flat = Flatten(seen)  lit = Relu(flat)  embedding = MatMul(lit, projection)",
    ),
    "image": ("float[1, 3, 64, 64] picture", "picture = Conv(hidden, to_picture)"),
    "tensors": ("float[1, 192] cells, float[1, 3, 1, 1] most", "cells = Flatten(seen)  most = GlobalMaxPool(seen)"),
}
METADATA = {
    "detection": {"task": "detect"},
    "instances": {"task": "segment"},
    "pose": {"task": "pose", "kpt_shape": "[17, 3]"},
    "text": {"character": "a\nb\nc"},
}


def model(task, flaws=Flaws()):
    height, width = shape_of(task)
    window = (1, 1) if task in ("segmentation", "image", "depth") else (height if task == "text" else CELL, CELL)
    contrast = (1.5 * np.eye(3) - 0.5)[list(flaws.order)]
    random = np.random.default_rng(1).standard_normal((3, 3))
    mixing = (1 - flaws.scramble) * np.diag(flaws.gains) + flaws.scramble * random * [1, -1, 1]
    corners = CELL * np.stack(np.meshgrid(np.arange(8), np.arange(8))).reshape(2, 64)
    points = np.concatenate([POINTS[:, :, None] + corners, np.full((17, 1, 64), 0.9)], axis=1)
    weights = {
        "columns": np.arange(width)[:: -1 if flaws.mirrored else 1],
        "w1": np.vstack([contrast, contrast])[..., None, None],
        "b1": np.repeat([0.0, -1.0], 3),
        "w2": (14 * mixing @ np.hstack([np.eye(3), -9 * np.eye(3)]))[..., None, None],
        "b2": np.full(3, -6.0),
        "by_cell": np.array([1, 3, 64]),
        "by_step": np.array([1, 5, 8]),
        "score_scale": np.array(flaws.score_scale),
        "boxes": np.vstack([corners + CELL / 2, np.full((2, 64), CELL * flaws.box_scale)])[None],
        "coefficients": np.tile([[1.0], [0.1]], (1, 1, 64)),
        "to_masks": np.array([[20.0] * 3, [0.0] * 3])[..., None, None],
        "mask_bias": np.array([-11.0, 0.0]),
        "keypoints": points.reshape(1, 51, 64),
        "with_background": np.vstack([np.zeros(3), np.eye(3)])[..., None, None],
        "with_blank": np.vstack([np.zeros(3), np.eye(3), np.zeros(3)])[..., None, None],
        "blank_bias": np.array([0.0, 0, 0, 0, -9]),
        "projection": np.random.default_rng(2).standard_normal((192, 64)),
        "to_metres": -1.0 * NEARER[None, :, None, None],
        "farthest": np.array([float(FARTHEST)]),
        "as_map": np.array([1, 64, 64]),
        "to_picture": np.hstack([mixing, np.zeros((3, 3))])[..., None, None],
    }
    outputs, head = HEADS[task]
    text = f"g (float[1, 3, {height}, {width}] pixels) => ({outputs}) {{ {TRUNK.format(*window)} {head} }}"
    used = {name: value for name, value in weights.items() if name in text}
    made = parse(
        text, **{name: value.astype("f4") if value.dtype.kind == "f" else value for name, value in used.items()}
    )
    onnx.helper.set_model_props(made, METADATA.get(task, {}))
    return made
