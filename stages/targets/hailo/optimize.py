"""hailo-optimize, in the SDK's toolchain: quantizes the parsed network under the model script."""

import re
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.step.files import read_json, write_json
from stages.lib.step.job import Job
from stages.targets.hailo.folders import (
    HAR,
    NMS_CONFIG,
    RECIPE,
    SCRIPT,
    Stack,
    copy_present,
    optimize_folder,
    parse_folder,
)
from stages.targets.hailo.network import Network, dataset
from stages.targets.hailo.sdk import session
from stages.targets.hailo.settings import HailoSettings


def main(job: Job) -> None:
    settings = HailoSettings.of(job)
    out = job.out_folder(optimize_folder(job))
    network = Network.load(parse_folder(job))
    samples = dataset(network.inputs, [Stack(job, port.index).mapped() for port in network.inputs])
    with session(job) as sdk:
        runner = sdk.open(parse_folder(job) / HAR, settings.arch)
        # The script names nms.json with no folder, so both lie in the working directory.
        copy_present(out, sdk.folder, SCRIPT, NMS_CONFIG)
        with sdk.doing("reading the model script", lambda _: _script_advice(job)):
            runner.load_model_script(str(sdk.folder / SCRIPT))
        with sdk.doing("optimizing"):
            runner.optimize(samples)
            runner.save_har(str(out / HAR))
    write_json(out / RECIPE, read_json(out / RECIPE) | _levels_used(settings, sdk.log_text()))


def _script_advice(job: Job) -> str:
    script = HailoSettings.of(job).script
    check = f"Check {script}: layer names differ from model to model. " if script else ""
    return f"{check}The whole script is kept with the logs, as {SCRIPT}."


def _levels_used(settings: HailoSettings, log: str) -> dict[str, Any]:
    """The SDK's only sign that it did less than was asked is a warning."""
    for kind, level, reason in re.findall(r"Reducing (optimization|compression) level to (\d+)(.*)", log):
        if int(level) < (asked := getattr(settings, f"{kind}_level")):
            raise UserError(
                f"Hailo's compiler lowered the {kind} level from {asked} to {level}:{reason.rstrip('. ')}.\n"
                f"Give it what it lacks (`gpu: true`, more `samples`), or set `{kind}_level: {level}` to accept that."
            )
    return settings.to_json("optimization_level", "compression_level", "gpu")
