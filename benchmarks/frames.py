"""YOLOv5n with `nms` and `input: image`, beside the plain artifact with tuned numpy: mAP, and time from frame to boxes.

Both sides letterbox alike into a canvas that they keep, and call the runtime directly, with no copy of its outputs.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.common import print_table
from benchmarks.int8.runtimes import TITLES, load, peers_python
from stages.lib.convert.benchmark import cpu_name, interleaved_medians
from stages.lib.samples.decode import decode_image
from tests.support.converted import SECTIONS
from tests.support.project import Project
from tests.support.zoo import ZOO, add_zoo_model

MODEL, SIDE, FRAMES = "yolov5n_320", 320, 20
# Those of scoring, and those of an application.
THRESHOLDS = {"scored": (0.01, 0.6), "shown": (0.25, 0.7)}


def build(project: Project) -> None:
    kinds: dict[str, dict[str, Any]] = {"plain": {}}
    for kind, (score, overlap) in THRESHOLDS.items():
        kinds[kind] = {"input": "image", "nms": {"score_threshold": score, "iou_threshold": overlap}}
    targets = {each: {f"{each}-{kind}": {"model": "m"} | keys for kind, keys in kinds.items()} for each in SECTIONS}
    project.write_params({"models": {"m": add_zoo_model(project, MODEL, samples=64)}, **targets})
    project.run_stages("plan@m", "prepare@m", "calibrate@m")
    for section, evaluate in SECTIONS.items():
        for name in (name for name in targets[section] if not (project.root / "artifacts" / name).exists()):
            project.run_stage(f"{section}@{name}")
            if not name.endswith("shown"):
                project.run_stage(f"{evaluate}@{name}")


def runner(section: str, name: str) -> Callable[[np.ndarray], np.ndarray]:
    """From the canvas to the first output."""
    predictor: Any = load(section, Path("artifacts", name))
    is_plain = name.endswith("plain")
    if section == "litert":
        interpreter = predictor.interpreter
        fed = interpreter.tensor(interpreter.get_input_details()[0]["index"])
        read = interpreter.tensor(interpreter.get_output_details()[0]["index"])

        def run(canvas: np.ndarray) -> np.ndarray:
            if is_plain:
                np.multiply(canvas, np.float32(1 / 255), out=fed()[0])
            else:
                fed()[0] = canvas
            interpreter.invoke()
            return read()

        return run
    tensor = np.empty((1, 3, SIDE, SIDE), np.float32)

    def prepared(canvas: np.ndarray) -> np.ndarray:
        for plane, channel in zip(tensor[0], cv2.split(canvas), strict=True) if is_plain else ():
            np.multiply(channel, np.float32(1 / 255), out=plane)
        return tensor if is_plain else canvas[None]

    if section == "openvino":
        return lambda canvas: predictor.request.infer([prepared(canvas)], share_inputs=True, share_outputs=True)[0]
    session = predictor._session
    return lambda canvas: session.ort.run(None, {session.inputs[0]: prepared(canvas)})[0]


def decode(rows: np.ndarray, score: float, overlap: float) -> np.ndarray:
    rows = rows[rows[:, 4] >= score]
    labels = rows[:, 5:].argmax(axis=1)
    scores, boxes = rows[np.arange(len(rows)), labels + 5] * rows[:, 4], rows[:, :4]
    boxes[:, :2] -= boxes[:, 2:] / 2
    kept = np.asarray(cv2.dnn.NMSBoxesBatched(boxes, scores, labels, score, overlap), np.intp)[:100]  # type: ignore[arg-type]
    return np.column_stack([boxes[kept], scores[kept], labels[kept]])


def times(section: str, kind: str, frames: list[np.ndarray]) -> list[float]:
    """Milliseconds for a frame: plain, and wrapped."""
    canvas, plain, wrapped = (
        np.empty((SIDE, SIDE, 3), np.uint8),
        *(runner(section, f"{section}-{k}") for k in ("plain", kind)),
    )

    def over_frames(finish: Callable[[], object]) -> Callable[[], None]:
        def run() -> None:
            for frame in frames:
                height, width = (round(side * SIDE / max(frame.shape)) for side in frame.shape[:2])
                canvas[:] = 114
                canvas[:height, :width] = cv2.resize(frame, (width, height))
                finish()

        return run

    calls = lambda: decode(plain(canvas)[0], *THRESHOLDS[kind]), lambda: wrapped(canvas).copy()
    return [1000 * each / len(frames) for each in interleaved_medians(*map(over_frames, calls))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="keep the builds here, and reuse those that it holds")
    work = parser.parse_args().work
    peers_python()
    cv2.setNumThreads(1)
    files = sorted((ZOO / "data/coco_val/images").iterdir())[:FRAMES]
    frames, rows = [decode_image(file.read_bytes()) for file in files], []
    with tempfile.TemporaryDirectory() as temporary:
        build(project := Project((work or Path(temporary)).resolve() / "frames"))
        with contextlib.chdir(project.root):
            for section, title in TITLES.items():
                scores = [f"{project.metrics(f'{section}-{kind}')['map']:.2f}" for kind in ("plain", "scored")]
                pairs = (times(section, kind, frames) for kind in reversed(THRESHOLDS))
                rows.append([title, *scores, *(f"{ours:.2f} / {peer:.2f} = {ours / peer:.2f}" for peer, ours in pairs)])
    print(f"\nMilliseconds from frame to boxes, wrapped over plain, on one thread of an {cpu_name()}.\n")
    print_table(["Runtime", "mAP, plain", "mAP, wrapped", "Time at a threshold of 0.25", "At 0.01"], rows)


if __name__ == "__main__":
    main()
