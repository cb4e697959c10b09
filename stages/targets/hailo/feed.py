"""What the chip is fed. One Normalization, or its absence, decides both the model script and the samples' range."""

from dataclasses import dataclass

import numpy as np

from stages.lib.core.console import progress, say
from stages.lib.core.job import Job
from stages.lib.core.parallel import ordered_map
from stages.lib.graph.chain import Chain
from stages.lib.samples.samples import Samples
from stages.lib.scoring.feed import body_inputs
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


def choose_normalization(job: Job, network: Network, samples: Samples) -> Normalization | None:
    if not HailoSettings.of(job).normalize_on_chip:
        return None
    image, pixels = samples.interface["image"], samples.load(0).pixels
    port = next((port for port in network.inputs if image and port.tensor == image["name"]), None)
    if pixels is None:
        reason = "the samples arrive already preprocessed"
    elif port is None:
        reason = "the body starts inside the graph, so the host normalizes and then runs head.onnx"
    elif np.dtype(port.dtype).kind != "f":
        reason = "the graph takes raw pixels and does its own"
    elif port.chip_shape != list(pixels.shape):
        reason = f"the compiler lays the input out as {port.chip_shape}, not as an image"
    else:
        mean, std = (
            np.broadcast_to(amounts, pixels.shape[2]).tolist() for amounts in (job.preprocess.mean, job.preprocess.std)
        )
        return Normalization(port.layer, mean, std)
    say(f"The HEF adds no normalization: {reason}.")
    return None


def write_inputs(job: Job, network: Network, samples: Samples, normalization: Normalization | None) -> None:
    chain = Chain.load(parse_folder(job))
    raw = [port.tensor for port in network.inputs if normalization and port.layer == normalization.layer]

    def chip_inputs(index: int) -> list[np.ndarray]:
        sample = samples.load(index)
        values = body_inputs(sample, samples, chain, raw)
        return [port.chip_input(values[port.tensor], port.tensor in raw) for port in network.inputs]

    for arrays in progress(ordered_map(chip_inputs, range(len(samples))), len(samples), "preprocessing"):
        for port, array in zip(network.inputs, arrays, strict=True):
            Stack(job, port.index).append(array[None], len(samples))
