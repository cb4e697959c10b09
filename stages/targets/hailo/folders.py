"""Where the stages leave their results for each other."""

import shutil
from pathlib import Path

from stages.lib.step.job import Job

HAR = "model.har"
RECIPE = "recipe.json"
SCRIPT = "model.alls"
NMS_CONFIG = "nms.json"


def parse_folder(job: Job) -> Path:
    return Path("build/hailo", job.name, "parse")


def optimize_folder(job: Job) -> Path:
    return Path("build/hailo", job.name, "optimize")


def copy_present(source: Path, target: Path, *patterns: str) -> None:
    for pattern in patterns:
        for path in source.glob(pattern):
            shutil.copyfile(path, target / path.name)
