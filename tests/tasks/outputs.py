"""Scripted outputs for each task, over 24 images, with the labels that they match."""

import json

import numpy as np
from PIL import Image

from tests.support.scripted import HEIGHT, SIDE, WIDTH, write

COUNT = 24
RANDOM = np.random.default_rng(0)
# Left, top, width and height in the input's pixels. An image is stretched, so it is twice as wide.
BOXES = np.column_stack([4 * RANDOM.integers(1, 7, (COUNT, 2)), 4 * RANDOM.integers(5, 9, (COUNT, 2))])
CLASSES = np.arange(COUNT) % 2
SCORES = np.linspace(0.6, 0.9, COUNT)
POINTS = 4 * ((BOXES[:, None, :2] + BOXES[:, None, 2:] * RANDOM.uniform(0.2, 1, (COUNT, 17, 2))) // 4)
WORDS = ["".join(RANDOM.choice(list("abc "), 5)).strip() + "a" for _ in range(COUNT)]
CHARACTERS = "abc "


def coco(project, categories=2):
    annotations = []
    for index, (x, y, width, height) in enumerate((BOXES * [2, 1, 2, 1]).tolist()):
        outline = [x, y, x + width, y, x + width, y + height, x, y + height]
        points = np.column_stack([POINTS[index] * [2, 1], np.full(17, 2)]).ravel().tolist()
        annotations.append(
            {"image_id": index, "category_id": 1 + index % categories, "bbox": [x, y, width, height]}
            | {"segmentation": [outline], "keypoints": points, "area": width * height}
        )
    images = [{"id": index, "file_name": f"{index}.png"} for index in range(COUNT)]
    names = [{"id": 1 + index, "name": name} for index, name in enumerate(["cat", "dog"][:categories])]
    document = {"images": images, "annotations": annotations, "categories": names}
    return write(project, "data/labels.json", json.dumps(document))


def class_maps():
    maps = np.zeros((COUNT, SIDE, SIDE), np.uint8)
    for each, (x, y, width, height), label in zip(maps, BOXES, CLASSES, strict=True):
        each[y : y + height, x : x + width] = label + 1
    return maps


def png_masks(project):
    (project.root / "data/masks").mkdir(exist_ok=True)
    for index, classes in enumerate(class_maps()):
        mask = Image.fromarray(classes).resize((WIDTH, HEIGHT), Image.Resampling.NEAREST)
        mask.save(project.root / f"data/masks/{index}_mask.png")
    return "data/masks"


def rows(classes, extra):
    """As YOLOv8 gives them, with the object in the first of 128 rows."""
    table = np.zeros((COUNT, 128, 4 + classes + extra.shape[1]))
    table[:, 0, :4] = np.column_stack([BOXES[:, :2] + BOXES[:, 2:] / 2, BOXES[:, 2:]])
    table[np.arange(COUNT), 0, 4 + CLASSES % classes] = SCORES
    table[:, 0, 4 + classes :] = extra
    return table.transpose(0, 2, 1)


def instances():
    prototypes = np.stack([np.where(class_maps() > 0, 5.0, -5.0), np.zeros((COUNT, SIDE, SIDE))], axis=1)
    return {"rows": rows(2, np.tile([1, 0], (COUNT, 1))), "prototypes": prototypes}


def people():
    return {"rows": rows(1, np.concatenate([POINTS, np.ones((COUNT, 17, 1))], axis=2).reshape(COUNT, -1))}


def heatmaps():
    maps = np.zeros((COUNT, 17, 16, 16))
    x, y = (POINTS.astype(int) // 4).transpose(2, 0, 1)
    maps[np.arange(COUNT)[:, None], np.arange(17), y, x] = 0.9
    return {"maps": maps}


def landmarks():
    return {"points": POINTS.reshape(COUNT, -1) / SIDE}


def segments():
    return {"maps": 8.0 * np.eye(3)[class_maps()].transpose(0, 3, 1, 2)}


def vectors():
    return {"vector": np.random.default_rng(1).standard_normal((COUNT, 64))}


def steps():
    """Each character lasts two steps, and a blank follows it."""
    best = np.zeros((COUNT, 20), int)
    for line, word in zip(best, WORDS, strict=True):
        line[: 3 * len(word)] = [step for letter in word for step in (*[CHARACTERS.index(letter) + 1] * 2, 0)]
    return {"steps": 5.0 * np.eye(5)[best]}


def transcripts(project):
    return write(project, "data/labels.txt", "".join(f"{index}.png\t{word}\n" for index, word in enumerate(WORDS)))


def classes():
    return {"logits": 5.0 * np.eye(4)[np.arange(COUNT) % 4]}


def class_table(project):
    return write(project, "data/labels.csv", "".join(f"{index}.png,{index % 4}\n" for index in range(COUNT)))


TAGS = np.random.default_rng(2).random((COUNT, 5)) < 0.4


def tags():
    return {"logits": 8.0 * TAGS - 4}


def tag_table(project):
    rows = (",".join([f"{index}.png", *map(str, row.astype(int))]) for index, row in enumerate(TAGS))
    return write(project, "data/labels.csv", "\n".join(["file,a,b,c,d,e", *rows]))


def distances():
    """A floor that rises from each image's own distance, with the object nearer."""
    floor = 1.4 ** (np.arange(COUNT) % 6)[:, None, None] * np.linspace(2, 3, SIDE)[:, None]
    return {"metres": (floor * np.where(class_maps() > 0, 0.9, 1))[:, None]}


def depth_files(project):
    (project.root / "data/depth").mkdir(exist_ok=True)
    for index, metres in enumerate(distances()["metres"][:, 0]):
        Image.fromarray(np.rint(1000 * metres.repeat(2, 1)).astype("u2")).save(project.root / f"data/depth/{index}.png")
    return "data/depth"


def priors(count=1100):
    """As an SSD gives them: the background fills every row but the first."""
    scores = np.tile([0.998, 0.001, 0.001], (COUNT, count, 1))
    scores[np.arange(COUNT), 0, 0], scores[np.arange(COUNT), 0, 1 + CLASSES] = 0.999 - SCORES, SCORES
    corners = np.random.default_rng(3).uniform(0, 0.7, (COUNT, count, 2))
    boxes = np.concatenate([corners, corners + 0.3], axis=2)
    boxes[:, 0] = np.column_stack([BOXES[:, :2], BOXES[:, :2] + BOXES[:, 2:]]) / SIDE
    return {"scores": scores, "boxes": boxes}


def one_class(project):
    return coco(project, categories=1)


# For each: the outputs, the task, what writes the labels, and the metric that needs them.
TASKS = {
    "classification": (classes, {"type": "classification"}, class_table, "top1"),
    "detection": (
        lambda: {"rows": rows(2, np.zeros((COUNT, 0)))},
        {"type": "detection", "format": "yolov8"},
        coco,
        "map",
    ),
    "ssd": (priors, {"type": "detection", "format": "ssd"}, coco, "map"),
    "multilabel": (tags, {"type": "multilabel"}, tag_table, "f1"),
    "depth": (distances, {"type": "depth"}, depth_files, "delta1"),
    "instances": (instances, {"type": "instances", "format": "yolov8"}, coco, "mask_map"),
    "people": (people, {"type": "pose", "format": "yolov8"}, one_class, "keypoint_map"),
    "heatmaps": (heatmaps, {"type": "pose", "format": "heatmaps", "top_down": False}, one_class, "keypoint_map"),
    "landmarks": (landmarks, {"type": "pose", "format": "coordinates", "box_frame": [1, 1]}, None, None),
    "polygons": (segments, {"type": "segmentation"}, coco, "miou"),
    "masks": (segments, {"type": "segmentation"}, png_masks, "miou"),
    "embedding": (vectors, {"type": "embedding"}, None, None),
    "text": (steps, {"type": "text", "characters": CHARACTERS}, transcripts, "exact"),
}


def damaged(outputs):
    """Every second image gets the outputs of another."""
    order = np.where(np.arange(COUNT) % 2, np.roll(np.arange(COUNT), 3), np.arange(COUNT))
    return {name: value[order] for name, value in outputs.items()}
