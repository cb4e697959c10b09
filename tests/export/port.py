"""A port of run.py that is written from the manifest alone. It imports none of edgekiln's code, and no OpenCV."""

import base64
import io
import json

import numpy as np
from PIL import Image


def raw(folder, entries):
    return {
        each["name"]: np.fromfile(folder / each["file"], np.dtype(each["dtype"]).newbyteorder("<")).reshape(
            each["shape"]
        )
        for each in entries
    }


def stored(tensor, port):
    return np.ascontiguousarray(tensor.transpose(port["axes"])) if port["axes"] else tensor


def sampled(values, rows, columns, antialias=False):
    """Bilinearly, at these places among the pixels of the first two axes."""
    for axis, places in ((1, columns), (0, rows)):
        length = values.shape[axis]
        reach = max(1, length / len(places)) if antialias else 1
        places = places if antialias else places.clip(0, length - 1)
        weights = (1 - np.abs(places[:, None] - np.arange(length)) / reach).clip(0)
        values = np.moveaxis(np.tensordot(weights / weights.sum(1, keepdims=True), values, (1, axis)), 0, axis)
        values = np.floor(values + 0.5) if antialias else values
    return values


def resized(values, size, antialias=False):
    places = ((np.arange(new) + 0.5) * old / new - 0.5 for new, old in zip(size, values.shape, strict=False))
    return sampled(values, *places, antialias)


class Port:
    """`run(file, arrays)` calls a runtime with the file's inputs by name, and gives its outputs by name."""

    def __init__(self, folder, run=None):
        self.folder, self.run = folder, run
        self.manifest = json.loads((folder / "manifest.json").read_text())
        self.task, self.size = self.manifest["decoding"]["settings"], np.array(self.manifest["source"]["image"]["size"])
        self.parts = [part for part in self.manifest["parts"] if part["needed"]]
        self.pixels = self.fitted(np.asarray(Image.open(folder / self.manifest["known"]["input"])))

    def fitted(self, photo):
        settings, size = self.manifest["preprocess"]["settings"], self.size
        self.old = old = np.array(photo.shape[:2])
        new, self.offset = size, np.zeros(2, int)
        if settings["resize"] == "letterbox":
            new = np.rint(old * min(size / old)).astype(int)
            self.offset = (size - new) // 2 * (settings["align"] == "center")
        elif settings["resize"] == "crop":
            new = old * settings["short_side"] // min(old)
            self.offset = -np.rint((new - size) / 2).astype(int)
        self.scale = new / old
        antialias = {"linear": False, "pil-bilinear": True}[settings["interpolation"]]
        scaled = np.floor(resized(photo.astype(float), new, antialias) + 0.5)
        (top, left), canvas = self.offset + 200, np.full((*(size + 400), 3), float(settings["pad"]))
        canvas[top : top + new[0], left : left + new[1]] = scaled
        return canvas[200:-200, 200:-200]

    def fed(self, port):
        settings, values = self.manifest["preprocess"]["settings"], self.pixels
        if port["color"] == "gray":
            values = np.rint(values @ [[0.299], [0.587], [0.114]])
        values = values[..., ::-1] if port["color"] == "bgr" else values
        values = values if port["pixels"] else (values - settings["mean"]) / settings["std"]
        values = values.transpose(2, 0, 1) if port["layout"].endswith("chw") else values
        if port["scale"] is not None:
            values = (np.rint(values / port["scale"]) + port["zero_point"]).clip(-128, 127)
        return np.ascontiguousarray(values.reshape(port["shape"]), port["dtype"])

    def outputs(self):
        known = {}
        for part in self.parts:
            inputs = {p["name"]: self.fed(p) if p["color"] else stored(known[p["tensor"]], p) for p in part["inputs"]}
            given = self.run(self.folder / part["files"][0], inputs)
            for port in part["outputs"]:
                values = given[port["name"]]
                assert (values.dtype.name, list(values.shape)) == (port["dtype"], port["shape"])
                if port["scale"] is not None:
                    values = (values.astype("f4") - port["zero_point"]) * np.float32(port["scale"])
                known[port["tensor"] or port["name"]] = (
                    values.transpose(np.argsort(port["axes"])) if port["axes"] else values
                )
        return {name: known[name] for name in (port["tensor"] or port["name"] for port in self.parts[-1]["outputs"])}

    def results(self, outputs=None):
        outputs = outputs or self.outputs()
        if self.task["type"] == "tensors":
            return {"outputs": {name: {"values": each.ravel()} for name, each in outputs.items()}}
        if self.manifest["decoding"]["in_artifact"]:
            return self.finished(outputs)
        return getattr(self, self.task["type"])(*(each[0] for each in outputs.values()))

    def named(self, index, **more):
        names = self.manifest["classes"]
        return {"class": int(index), "name": names[index] if index < len(names) else f"class {index}", **more}

    def on_photo(self, points):
        return (points - self.offset[::-1]) / self.scale[::-1]

    def map_on_photo(self, plane):
        sides = zip(self.old, self.scale, self.offset, np.array(plane.shape) / self.size, strict=True)
        return sampled(
            plane, *(((np.arange(n) + 0.5) * scale + offset) * cell - 0.5 for n, scale, offset, cell in sides)
        )

    def classification(self, logits):
        scores = np.exp(logits) / np.exp(logits).sum()
        return {"classes": [self.named(index, score=scores[index]) for index in np.argsort(-scores)[:5]]}

    def multilabel(self, logits):
        scores = 1 / (1 + np.exp(-logits))
        return {
            "tags": [self.named(i, score=scores[i]) for i in np.argsort(-scores) if scores[i] >= self.task["threshold"]]
        }

    def embedding(self, vector):
        return {"embedding": vector / np.linalg.norm(vector)}

    def text(self, steps):
        best = steps.argmax(1)
        return {"text": "".join(self.task["characters"][i - 1] for i in best[np.diff(best, prepend=-1) != 0] if i)}

    def image(self, picture):
        low, high = self.task["range"]
        levels = np.rint(255 * ((picture - low) / (high - low)).clip(0, 1)).transpose(1, 2, 0)
        return {"picture": levels, "height": len(levels), "width": levels.shape[1]}

    def depth(self, planes):
        plane = self.map_on_photo(planes[0])
        place = {"left": 0, "top": 0, "width": self.old[1], "height": self.old[0]}
        levels = 65535 * (plane - plane.min()) / np.ptp(plane)
        return place | {"lowest": plane.min(), "highest": plane.max(), "depth": levels}

    def segmentation(self, maps):
        best = resized(maps.transpose(1, 2, 0), self.size).argmax(2)
        rows, columns = (
            ((np.arange(n) + 0.5) * s + o).astype(int)
            for n, s, o in zip(self.old, self.scale, self.offset, strict=True)
        )
        best = best[rows][:, columns]
        return {"segments": [self.named(i, pixels=(best == i).sum(), mask=best == i) for i in np.unique(best)]}

    def pose(self, output):
        if self.task["format"] != "heatmaps":
            return self.detection(
                output,
                6,
                lambda box, row: {
                    "keypoints": np.hstack([self.on_photo(row.reshape(2, 3)[:, :2]), row.reshape(2, 3)[:, 2:]])
                },
            )
        points = []
        for plane in output:
            y, x = np.unravel_index(plane.argmax(), plane.shape)
            shift = [
                np.sign(line[i + 1] - line[i - 1]) if 0 < i < len(line) - 1 else 0
                for line, i in ((plane[y], x), (plane[:, x], y))
            ]
            place = (np.array([x, y]) + np.array(shift) / 4) * (self.size / plane.shape)[::-1]
            points.append([*self.on_photo(place + 0.5) - 0.5, plane[y, x]])
        return {"keypoints": points}

    def instances(self, output, prototypes):
        def mask(box, coefficients):
            y, x = np.indices(self.old) + 0.5
            inside = (box[0] <= x) & (x < box[2]) & (box[1] <= y) & (y < box[3])
            return {"mask": inside & (self.map_on_photo(np.tensordot(coefficients, prototypes, 1)) > 0)}

        return self.detection(output, len(prototypes), mask)

    def detection(self, output, extra=0, more=lambda box, row: {}):
        assert "activation" not in self.task
        rows = output.T if self.task["format"] == "yolov8" else output
        first = 4 if self.task["format"] == "yolov8" else 5
        scores = rows[:, first : rows.shape[1] - extra] * (rows[:, 4:5] if first == 5 else 1)
        boxes, kept = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2]), []
        labels, scores = scores.argmax(1), scores.max(1)
        for i in np.argsort(-scores, kind="stable"):
            rivals = (overlap(boxes[i], boxes[j]) for j in kept if labels[j] == labels[i] and self.task["nms"])
            if scores[i] >= self.task["score_threshold"] and max(rivals, default=0) <= self.task["iou_threshold"]:
                kept.append(i)
        kept = kept[: self.task["max_detections"]]
        return self.boxes((boxes[i], scores[i], labels[i], rows[i, rows.shape[1] - extra :], more) for i in kept)

    def finished(self, outputs):
        if "detections" in outputs:
            rows = [(row[:4], row[4], row[5]) for row in outputs["detections"][0] if row[4] > 0]
        else:
            boxes = outputs["boxes"][0][:, [1, 0, 3, 2]] * np.tile(self.size[::-1], 2)
            rows = list(zip(boxes, outputs["scores"][0], outputs["classes"][0], strict=True))[
                : int(outputs["count"][0])
            ]
        return self.boxes((*row, None, lambda *_: {}) for row in rows)

    def boxes(self, rows):
        found = []
        for box, score, label, extra, more in rows:
            box = self.on_photo(box.reshape(2, 2)).clip(0, self.old[::-1]).ravel()
            if (box[2:] > box[:2]).all():
                found.append(self.named(int(label), box=box, score=score, **more(box, extra)))
        return {"detections": found}


def overlap(first, second):
    shared = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod()
    return shared / ((first[2:] - first[:2]).prod() + (second[2:] - second[:2]).prod() - shared)


def matches(folder, results):
    """Whether they are the known results, by the rule that the schema gives for `known.tolerance`."""
    known = json.loads((folder / "manifest.json").read_text())["known"]
    expected, (count, within) = json.loads((folder / known["results"]).read_text()), known["tolerance"].values()

    def is_within(key, wanted, given):
        if key in ("class", "name") or (key == "text" and within[key] == 0):
            return wanted == given
        if key == "mask":
            runs = np.repeat(np.arange(len(wanted["counts"])) % 2, wanted["counts"])
            return np.mean(given != runs.reshape(wanted["size"][::-1]).T) <= within[key]
        if isinstance(wanted, dict):
            return all(is_within(name, each, given[name]) for name, each in wanted.items() if name != "shape")
        if within[key] is None:
            return True
        if isinstance(wanted, str):
            picture = np.array(Image.open(io.BytesIO(base64.b64decode(wanted.partition(",")[2]))), float)
            return np.abs(picture - given).mean() <= within[key]
        return np.abs(np.subtract(wanted, given)).max() <= within[key]

    if count is None:
        return is_within("", expected, results)
    ((key, entries),) = expected.items()
    assert count > 0, "there is nothing to compare"
    return all(any(is_within("", entry, each) for each in results[key]) for entry in entries[:count])
