"""The zoo: real models and images that are other people's work, and so lie outside the repository."""

import json
import os
from collections import Counter
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
ZOO = Path(os.environ.get("EDGEKILN_ZOO", REPOSITORY.parent / "shared" / "zoo"))

_COCO = {"images": "data/coco_train/images", "holdout": "data/coco_val/images"}
_DETECTOR = _COCO | {"labels": "data/coco_val/instances.json"}
_IMAGENET = {"images": "data/calibration.txt", "holdout": "data/holdout.txt", "labels": "data/imagenet1000/labels.csv"}
_LETTERBOX = {"resize": "letterbox", "align": "top-left"}
_CROP = {"resize": "crop", "short_side": 256, "interpolation": "pil-bicubic"}
_ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]
_PEOPLE = _COCO | {"holdout": "data/coco_people/images", "labels": "data/coco_people/keypoints.json"}
_MASKS = _COCO | {"holdout": "data/masked.txt", "labels": "data/coco_val/masks.json"}
_MEAN, _STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
_VOC_IDS = [5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72]

MODELS = {
    "efficientnet_lite0_224": _IMAGENET
    | {"preprocess": _CROP | {"mean": 127, "std": 128}, "task": {"type": "classification"}},
    "resnet18": _IMAGENET
    | {
        "preprocess": _CROP | {"short_side": 235, "mean": _MEAN, "std": _STD},
        "task": {"type": "classification"},
    },
    "yolov5n_320": _DETECTOR | {"preprocess": _LETTERBOX, "task": {"type": "detection", "format": "yolov5"}},
    "yolov5n_raw_416": _DETECTOR
    | {"preprocess": _LETTERBOX, "task": {"type": "detection", "format": "heads", "anchors": _ANCHORS}},
    "deimv2_atto_opset18": _DETECTOR
    | {"inputs": {"orig_target_sizes": [[320, 320]]}, "task": {"type": "detection", "format": "boxes"}},
    "deimv2_atto_opset18_raw": _DETECTOR | {"task": {"type": "detection", "format": "detr"}},
    "realesr_animevideov3_x4_128": _COCO
    | {"holdout": "data/first30.txt", "preprocess": {"interpolation": "area"}, "task": {"type": "image"}},
    "espcn_x3_224": _COCO | {"holdout": "data/first30.txt", "preprocess": {"color": "gray"}, "task": {"type": "image"}},
    "yolox_nano": _DETECTOR
    | {"preprocess": _LETTERBOX | {"color": "bgr", "std": 1}, "task": {"type": "detection", "format": "yolox"}},
    "nanodet_m_320": _DETECTOR
    | {
        "preprocess": {"color": "bgr", "mean": _MEAN[::-1], "std": _STD[::-1]},
        "task": {"type": "detection", "format": "gfl"},
    },
    "picodet_s_320": _DETECTOR
    | {"preprocess": {"mean": _MEAN, "std": _STD}, "task": {"type": "detection", "format": "gfl"}},
    "mobilenetv3_small_224": _IMAGENET
    | {"preprocess": _CROP | {"mean": _MEAN, "std": _STD}, "task": {"type": "classification"}},
    "yolov5n_seg_640": _MASKS | {"preprocess": _LETTERBOX, "task": {"type": "instances", "format": "yolov5"}},
    "yolo11n_pose_640": _PEOPLE | {"preprocess": _LETTERBOX, "task": {"type": "pose", "format": "yolov8"}},
    "simplepose_nano_256x192": _PEOPLE
    | {"preprocess": {"mean": _MEAN, "std": _STD}, "task": {"type": "pose", "format": "heatmaps"}},
    "deeplab_v3_257": _MASKS
    | {"preprocess": {"mean": 127.5, "std": 127.5}, "task": {"type": "segmentation", "category_ids": _VOC_IDS}},
    "selfie_seg_144x256": _PEOPLE | {"holdout": "data/large_people.txt", "task": {"type": "segmentation"}},
    "mobilenetv1_025_128": _IMAGENET
    | {"preprocess": _CROP | {"short_side": 146, "mean": 127.5, "std": 127.5}, "task": {"type": "classification"}},
    "reid_retail_0288": _COCO
    | {"holdout": _PEOPLE["holdout"], "preprocess": {"color": "bgr", "std": 1}, "task": {"type": "embedding"}},
    "ultraface_rfb320": _COCO
    | {
        "holdout": _PEOPLE["holdout"],
        "preprocess": {"mean": 127, "std": 128},
        "task": {"type": "detection", "format": "ssd", "background": "first"},
    },
    "lytnet_320x240": _COCO
    | {
        "holdout": "data/first30.txt",
        "preprocess": {"color": "bgr", "mean": 127.5, "std": 127.5},
        "task": {"type": "image", "range": [-1, 1]},
    },
}
# Measured without edgekiln, in the first metric of the model's task.
FLOAT_SCORES = {
    "efficientnet_lite0_224": 85.20,
    "yolov5n_320": 24.48,
    "yolov5n_raw_416": 27.60,
    "deimv2_atto_opset18": 25.80,
    "deimv2_atto_opset18_raw": 25.80,
    "yolox_nano": 28.86,
    "nanodet_m_320": 22.37,
    "yolov5n_seg_640": 25.69,
    "yolo11n_pose_640": 51.75,
    "simplepose_nano_256x192": 52.96,
    "deeplab_v3_257": 33.25,
    "selfie_seg_144x256": 62.14,
    "mobilenetv1_025_128": 47.33,
}


def resnet18():
    """The demo's model, which is not in the zoo, made on first use."""
    from demo.assemble import cached_model

    return cached_model()


def model_path(name):
    return resnet18() if name == "resnet18" else ZOO / "models" / f"{name}.onnx"


def add_zoo_model(project, name, **overrides):
    """Copies the model and its images into the project, and returns its entry for `models`."""
    settings = {"onnx": project.link(f"data/{name}.onnx", model_path(name))} | MODELS[name]
    labels = settings.get("labels", "")
    scored = "coco_people" if "people" in settings["holdout"] else "coco_val"
    for folder in ["imagenet1000"] if "imagenet" in labels else ["coco_train", scored]:
        if not (project.root / "data" / folder).exists():
            project.link(f"data/{folder}", ZOO / "data" / folder)

    def write_list(file, folder, keep):
        names = sorted(path.name for path in (ZOO / "data" / folder).iterdir())
        lines = [f"{folder}/{name}\n" for index, name in enumerate(names) if keep(index)]
        (project.root / "data" / file).write_text("".join(lines))

    if "imagenet" in labels:
        write_list("calibration.txt", "imagenet1000/images", lambda index: index % 4 == 0)
        write_list("holdout.txt", "imagenet1000/images", lambda index: index % 4 != 0)
    elif settings["holdout"] == "data/large_people.txt":
        (project.root / settings["holdout"]).write_text("".join(f"coco_people/images/{n}\n" for n in _large_people()))
    elif settings["holdout"] == "data/masked.txt":
        names = sorted(image["file_name"] for image in project.read_json(_MASKS["labels"])["images"])
        (project.root / settings["holdout"]).write_text("".join(f"coco_val/images/{name}\n" for name in names))
    elif settings["holdout"] == "data/first30.txt":
        write_list("first30.txt", "coco_val/images", lambda index: index < 30)
    return {key: value for key, value in (settings | overrides).items() if value is not None}


def _large_people():
    """The photos of which people cover 15% or more."""
    labels, covered = json.loads((ZOO / "data/coco_people/keypoints.json").read_text()), Counter()
    for person in labels["annotations"]:
        covered[person["image_id"]] += person["area"]
    large = (image for image in labels["images"] if covered[image["id"]] >= 0.15 * image["width"] * image["height"])
    return sorted(image["file_name"] for image in large)
