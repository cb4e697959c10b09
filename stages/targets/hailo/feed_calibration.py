"""hailo-optimize, in the onnx toolchain: writes the model script (.alls), and the calibration set that goes with it.

The script states every setting that the SDK would otherwise choose from the machine it runs on. The same normalizations
decide both the script and the range of the samples.
"""

import re
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Samples
from stages.lib.scoring.feed import body_inputs
from stages.lib.step.console import progress, say, warn
from stages.lib.step.files import read_text, write_json
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map
from stages.targets.hailo.folders import NMS_CONFIG, RECIPE, SCRIPT, Stack, optimize_folder, parse_folder
from stages.targets.hailo.network import Network
from stages.targets.hailo.nms import Nms, plan_nms, read_anchors
from stages.targets.hailo.settings import HailoSettings, NmsSettings, too_few_images

MAX_SCRIPT_BYTES = 1 << 20
# By optimization level: the algorithm that trains on batches, which takes a batch size of its own.
TRAINING_ALGORITHMS = {2: "finetune", 3: "adaround", 4: "adaround"}

# edgekiln writes these commands. With a second one, the HEF would not match the samples or provenance.json.
GENERATED = {
    r"normalization\s*\(": "`preprocess.mean` and `std`, with `normalize_on_chip`",
    r"model_optimization_flavor\s*\(": "`optimization_level` and `compression_level`",
    r"model_optimization_config\s*\(\s*calibration\b": "the model's `samples`, and `batch_size`",
}
NMS_COMMAND = r"nms_postprocess\s*\("


@dataclass(frozen=True)
class Normalization:
    """The chip takes raw pixels at this input layer, and computes (pixel - mean) / std."""

    layer: str
    mean: list[float]
    std: list[float]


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
        values = body_inputs(sample, samples, chain, {"pixel_inputs": raw})
        return [port.chip_input(values[port.tensor], port.tensor in raw) for port in network.inputs]

    for arrays in progress(ordered_map(chip_inputs, range(len(samples))), len(samples), "preprocessing"):
        for port, array in zip(network.inputs, arrays, strict=True):
            Stack(job, port.index).append(array[None], len(samples))


def generated_commands(
    settings: HailoSettings,
    network: Network,
    count: int,
    normalizations: list[Normalization],
    nms: Nms | None,
    own: str,
) -> list[str]:
    """`own` is the user's script, which will follow them."""
    commands = []
    for number, normalization in enumerate(normalizations, 1):
        # The parser names layers of its own normalization1, normalization2 and so on.
        arguments = f"{_numbers(normalization.mean)}, {_numbers(normalization.std)}"
        if len(network.inputs) > 1:
            arguments += f", {normalization.layer}"
        commands.append(f"input_normalization{number if number > 1 else ''} = normalization({arguments})")
    level, batch_size = settings.optimization_level, min(settings.batch_size, count)
    commands += [
        f"model_optimization_flavor(optimization_level={level}, compression_level={settings.compression_level})",
        f"model_optimization_config(calibration, batch_size={batch_size}, calibset_size={count})",
    ]
    algorithm = TRAINING_ALGORITHMS.get(level)
    if algorithm and not find_command(rf"post_quantization_optimization\s*\(\s*{algorithm}\b", own):
        # AdaRound's number of images is what tells level 3 from level 4, so it is left to the level.
        images = f"dataset_size={count}, " if algorithm == "finetune" else ""
        commands.append(f"post_quantization_optimization({algorithm}, policy=enabled, {images}batch_size={batch_size})")
    if nms:
        commands += [f"change_output_activation({layer}, sigmoid)" for layer in nms.logit_layers]
        commands.append(f'nms_postprocess("{NMS_CONFIG}", meta_arch={nms.meta_arch}, engine=cpu)')
        if nms.meta_arch == "yolov8" and not find_command("width_splitter_defuse", own):
            # As in the Hailo Model Zoo's scripts for YOLOv8n and YOLO11n.
            commands.append("allocator_param(width_splitter_defuse=disabled)")
    return commands


def read_own_script(path: Path, has_nms: bool) -> str:
    # Commands copied from a web page or a PDF come with spaces that the SDK's parser does not know.
    text = "\n".join(" ".join(line.split()) for line in read_text(path, MAX_SCRIPT_BYTES).split("\n"))
    for pattern, keys in (GENERATED | ({NMS_COMMAND: "`nms`"} if has_nms else {})).items():
        if line := find_command(pattern, text):
            raise UserError(f"{path}:{line}: edgekiln writes this command itself, from {keys}. Remove the line.")
    if line := find_command(rf"{NMS_COMMAND}\s*[\"']", text):
        raise UserError(f"{path}:{line}: DVC would not track the file named here. Use `nms`, or keywords in its place.")
    if not (has_nms or find_command(NMS_COMMAND, text)) and (line := find_command(r"change_output_activation", text)):
        raise UserError(
            f"{path}:{line}: the HEF's outputs would no longer be those that tail.onnx and the task expect. "
            "Remove the line, and end `cut.outputs` after the activation."
        )
    if line := find_command(r"(input_conversion|resize)\s*\(", text):
        warn(
            f"{path}:{line}: the samples are not converted to match. If the emulator applies this command, "
            "the HEF is calibrated and scored on the wrong colours or size."
        )
    return text.strip()


def find_command(pattern: str, script: str) -> int | None:
    """The number of the first line that holds it, comments aside."""
    code = re.sub(r"#.*", "", script)
    found = re.search(rf"\b{pattern}", code)
    return code.count("\n", 0, found.start()) + 1 if found else None


def _numbers(values: list[float]) -> str:
    """Formats a list for the script, without exponents."""
    return "[" + ", ".join(np.format_float_positional(float(value), trim="0") for value in values) + "]"
