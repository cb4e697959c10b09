"""Loss against speed: a panel for each runtime, and a line from each model's peer to edgekiln."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.common import machine
from benchmarks.int8 import peers
from benchmarks.int8.runtimes import TITLES

OURS, PEER, GREY = "#d9480f", "#1c7ed6", "#868e96"
_TICKS = [-2, -1, 0, 1, 2, 5, 10, 20, 50, 100]


def loss_axis(axes: Axes) -> None:
    axes.set_yscale("symlog", linthresh=2)
    axes.set_yticks(_TICKS, [*map(str, _TICKS)])
    axes.set_ylim(-2.5, 130)
    axes.axhline(0, color=GREY, linewidth=0.8, linestyle=":")
    axes.spines[["top", "right"]].set_visible(False)


def save(figure: Figure, path: Path) -> None:
    figure.supylabel("Loss from float, % of the score", fontsize="medium")
    figure.savefig(path, dpi=100, metadata={"Software": None})


def draw(results: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    for axes, (section, title) in zip(figure.subplots(1, 3, sharex=True, sharey=True), TITLES.items(), strict=True):
        points = {
            who: {
                name: (found[who]["speed"], 100 * (1 - found[who]["score"] / found["float"]["score"]))
                for name, found in results.items()
                if who in found
            }
            for who in (section, peers.TITLES[section])
        }
        ours, theirs = points.values()
        for name in (name for name in ours if name in theirs):
            axes.plot(*zip(ours[name], theirs[name], strict=True), color=GREY, linewidth=0.5)
        axes.plot(*zip(*ours.values(), strict=True), "o", color=OURS, label="edgekiln")
        axes.plot(*zip(*theirs.values(), strict=True), "s", color=PEER, label=peers.TITLES[section], markersize=5)
        axes.axvline(1, color=GREY, linewidth=0.8, linestyle=":")
        axes.set_title(title, fontsize="medium")
        axes.legend(frameon=False, loc="lower left")
        loss_axis(axes)
    figure.supxlabel(f"Speed as a multiple of float in the same runtime, one thread ({machine()})", fontsize="medium")
    save(figure, path)
