"""hailo-optimize, in the onnx toolchain: writes the model script, and the calibration set that goes with it.

The same normalizations decide both the script and the range of the samples.
"""

from dataclasses import asdict

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Samples
from stages.lib.scoring.feed import body_inputs
from stages.lib.step.console import progress, say, warn
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.targets.hailo.folders import NMS_CONFIG, RECIPE, SCRIPT, Stack, optimize_folder, parse_folder
from stages.targets.hailo.network import Network
from stages.targets.hailo.nms import Nms, plan_nms, read_anchors
from stages.targets.hailo.script import NMS_COMMAND, Normalization, find_command, generated_commands, read_own_script
from stages.targets.hailo.settings import HailoSettings, NmsSettings, too_few_images


def main(job: Job) -> None:
    settings = HailoSettings.of(job)
    samples, network = Samples.of(job, "calibration"), Network.load(parse_folder(job))
    if warning := too_few_images(len(samples), settings.optimization_level, job.model):
        warn(warning)
    own_file = job.file("script")
    own = read_own_script(own_file, has_nms=bool(settings.nms)) if own_file else ""
    normalizations = choose_normalizations(job, network, samples)
    nms = _plan_nms(job, settings.nms, network, samples) if settings.nms else None
    commands = generated_commands(settings, network, len(samples), normalizations, nms, own)
    script = "\n".join([*commands, own]).strip() + "\n"

    out = job.out_folder(optimize_folder(job))
    (out / SCRIPT).write_text(script, encoding="utf-8")
    if nms:
        write_json(out / NMS_CONFIG, nms.config)
    recipe = {
        "calibration_images": len(samples),
        "normalization": asdict(normalizations[0]) if normalizations else None,
        "normalizations": [asdict(each) for each in normalizations],
        "nms": find_command(NMS_COMMAND, script) is not None,
    }
    write_json(out / RECIPE, recipe)
    write_inputs(job, network, samples, normalizations)


def _plan_nms(job: Job, settings: NmsSettings, network: Network, samples: Samples) -> Nms:
    if (image := samples.interface["image"]) is None:
        raise UserError("`nms` needs a model that takes an image.")
    return plan_nms(
        settings,
        network,
        image["size"],
        lambda ports: read_anchors(Chain.load(parse_folder(job)), samples.load(0).feeds, ports),
    )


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
