"""Runs inside a target's toolchain, so that a peer's file gets the same runtime and settings as edgekiln's."""

from functools import lru_cache, partial
from pathlib import Path

from stages.lib.convert.benchmark import interleaved_medians
from stages.lib.declare.plugins import target_module
from stages.lib.step.files import read_json
from stages.lib.step.predictor import Arrays, Predictor


@lru_cache(maxsize=3)
def _predictor(section: str, folder: Path) -> Predictor:
    return target_module(section, "predictor").PREDICTOR(folder, read_json(folder / "provenance.json"))


def predict(section: str, folder: Path, feeds: Arrays) -> Arrays:
    return _predictor(section, folder).predict(feeds)


def median_seconds(section: str, folders: list[Path], feeds: Arrays) -> list[float]:
    return interleaved_medians(*(partial(predict, section, folder, feeds) for folder in folders))
