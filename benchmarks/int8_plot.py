"""Score against speed, a panel for each model."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.common import machine
from benchmarks.int8_scores import METRICS

STYLES = {
    "ours": ("edgekiln", "#d9480f", "o"),
    "advice": ("ORT's advice", "#1c7ed6", "s"),
    "nncf": ("NNCF on OpenVINO", "#2b8a3e", "^"),
}
UNITS = {
    "map": "mAP",
    "mask_map": "mask mAP",
    "keypoint_map": "keypoint mAP",
    "miou": "mIoU",
    "top1": "top-1",
    "cosine": "cosine to float, x100",
    "psnr_db": "PSNR against float, dB",
}
COLUMNS = 4
GREY = "#868e96"


def draw(results: dict[str, dict[str, Any]], path: Path) -> None:
    rows = math.ceil(len(results) / COLUMNS)
    figure = Figure(figsize=(12, 2.3 * rows + 0.8), layout="constrained")
    for index, (name, found) in enumerate(results.items(), 1):
        axes = figure.add_subplot(rows, COLUMNS, index, ylabel=UNITS[METRICS[name]])
        axes.set_title(name, fontsize="medium")
        axes.spines[["top", "right"]].set_visible(False)
        axes.axvline(1, color=GREY, linewidth=0.8, linestyle=":")
        if found["ours"]["float"]:
            axes.axhline(found["ours"]["float"], color=GREY, linewidth=0.8, linestyle=":")
        for contender, row in found.items():
            _, color, marker = STYLES[contender]
            axes.plot(row["speed"], row["score"], color=color, marker=marker)
        axes.margins(0.12)
        axes.set_xlim(left=0)
    handles = [
        Line2D([], [], color=c, marker=marker, linestyle="", label=label) for label, c, marker in STYLES.values()
    ]
    handles.append(Line2D([], [], color=GREY, linestyle=":", label="float"))
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.supxlabel(f"Speed as a multiple of float under ONNX Runtime, one thread ({machine()})", fontsize="medium")
    figure.savefig(path, dpi=110, metadata={"Software": None})
