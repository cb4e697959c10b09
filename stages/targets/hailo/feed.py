"""What the chip is fed. The same normalizations decide both the model script and the range of the samples."""

from dataclasses import dataclass

import numpy as np

from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Samples
from stages.lib.scoring.feed import body_inputs
from stages.lib.step.console import progress, say
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.targets.hailo.folders import parse_folder
from stages.targets.hailo.network import Network
from stages.targets.hailo.settings import HailoSettings
from stages.targets.hailo.stacks import Stack


@dataclass(frozen=True)
class Normalization:
    """The chip takes raw pixels at this input layer, and computes (pixel - mean) / std."""

    layer: str
    mean: list[float]
    std: list[float]


def choose_normalizations(job: Job, network: Network, samples: Samples) -> list[Normalization]:
    """One for each image input that the chip can normalize."""
    if not HailoSettings.of(job).normalize_on_chip:
        return []
    pixels_by_input = samples.load(0).pixels_by_input
    if not pixels_by_input:
        say("The HEF adds no normalization: the samples arrive already preprocessed.")
    found = []
    for name, pixels in pixels_by_input.items():
        port = next((port for port in network.inputs if port.tensor == name), None)
        if port is None:
            reason = "the body starts inside the graph, so the host normalizes and then runs head.onnx"
        elif np.dtype(port.dtype).kind != "f":
            reason = "the graph takes raw pixels and normalizes them itself"
        elif port.chip_shape != list(pixels.shape):
            reason = f"the compiler lays the input out as {port.chip_shape}, not as an image"
        else:
            amounts = job.preprocess.mean, job.preprocess.std
            found.append(Normalization(port.layer, *(np.broadcast_to(x, pixels.shape[2]).tolist() for x in amounts)))
            continue
        say(f"The HEF adds no normalization{f' to {name!r}' if len(pixels_by_input) > 1 else ''}: {reason}.")
    return found


def write_inputs(job: Job, network: Network, samples: Samples, normalizations: list[Normalization]) -> None:
    chain = Chain.load(parse_folder(job))
    raw = [port.tensor for port in network.inputs if port.layer in {each.layer for each in normalizations}]

    def chip_inputs(index: int) -> list[np.ndarray]:
        sample = samples.load(index)
        values = body_inputs(sample, samples, chain, raw)
        return [port.chip_input(values[port.tensor], port.tensor in raw) for port in network.inputs]

    for arrays in progress(ordered_map(chip_inputs, range(len(samples))), len(samples), "preprocessing"):
        for port, array in zip(network.inputs, arrays, strict=True):
            Stack(job, port.index).append(array[None], len(samples))
