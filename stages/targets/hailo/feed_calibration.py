"""hailo-optimize, in the onnx toolchain: writes the model script, and the calibration set that goes with it."""

from dataclasses import asdict

from stages.lib.declare.errors import UserError
from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Samples
from stages.lib.step.console import warn
from stages.lib.step.files import write_json
from stages.lib.step.job import Job
from stages.targets.hailo.anchors import read_anchors
from stages.targets.hailo.feed import choose_normalizations, write_inputs
from stages.targets.hailo.folders import NMS_CONFIG, RECIPE, SCRIPT, optimize_folder, parse_folder
from stages.targets.hailo.levels import too_few_images
from stages.targets.hailo.network import Network
from stages.targets.hailo.nms import Nms, plan_nms
from stages.targets.hailo.script import NMS_COMMAND, find_command, generated_commands, read_own_script
from stages.targets.hailo.settings import HailoSettings, NmsSettings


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
