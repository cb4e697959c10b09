"""evaluate-hailo, in the onnx toolchain: takes the emulator's outputs through the tail and the task's decoder."""

import numpy as np

from stages.lib.core.errors import UserError
from stages.lib.core.files import read_json
from stages.lib.core.job import Job, run
from stages.lib.graph.chain import Chain
from stages.lib.graph.runtime import Arrays
from stages.lib.samples.samples import Sample, Samples
from stages.lib.scoring.scoring import score
from stages.targets.hailo.folders import RECIPE, optimize_folder, parse_folder
from stages.targets.hailo.network import Network
from stages.targets.hailo.nms import detections
from stages.targets.hailo.settings import HailoSettings
from stages.targets.hailo.stacks import Stack
from stages.tasks.detection.formats import decoded


def main(job: Job) -> None:
    samples = Samples.of(job, "holdout", HailoSettings.of(job).holdout_samples)
    size_bytes = (job.artifact_folder / "model.hef").stat().st_size
    if read_json(optimize_folder(job) / RECIPE)["nms"]:
        _score_detections(job, samples, size_bytes)
    else:
        _score_tensors(job, samples, size_bytes)


def _score_tensors(job: Job, samples: Samples, size_bytes: int) -> None:
    ports, chain = Network.load(parse_folder(job)).outputs, Chain.load(job.artifact_folder)
    stacks = {port.index: Stack(job, "output", port.index) for port in ports}
    for port in ports:
        if (shape := _sample_shape(stacks[port.index])) != port.chip_shape:
            raise UserError(
                f"after optimization, the emulator gives {port.layer} the shape {shape} in place of {port.chip_shape}, "
                "so it cannot be scored. Remove the commands that change outputs from `script`."
            )

    def run_artifact(sample: Sample) -> Arrays:
        outputs = {port.tensor: port.from_chip(_emulated(stacks[port.index], sample)) for port in ports}
        return chain.after(sample.feeds, outputs)

    score(job, samples, run_artifact, size_bytes=size_bytes)


def _score_detections(job: Job, samples: Samples, size_bytes: int) -> None:
    stack = Stack(job, "output", 0)
    shape = _sample_shape(stack)
    if shape is None or len(shape) != 3 or shape[1] != 5:
        raise UserError(
            f"the emulator's detections have the shape {shape}, and edgekiln reads [classes, 5, boxes]. "
            "The HEF is built; to score the network, add a target without NMS."
        )
    size = samples.interface["image"]["size"]
    score(job, samples, lambda sample: decoded(*detections(_emulated(stack, sample), size)), size_bytes=size_bytes)


def _sample_shape(stack: Stack) -> list[int] | None:
    return list(stack.mapped().shape[1:]) if stack.path.is_file() else None


def _emulated(stack: Stack, sample: Sample) -> np.ndarray:
    return stack.read(sample.index, sample.index + 1)[0]


if __name__ == "__main__":
    run(main)
