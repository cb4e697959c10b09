"""hailo-compile, in the SDK's toolchain: from the quantized HAR to the HEF, and what a deployer needs beside it."""

from dataclasses import asdict
from typing import Any

import onnx

from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.provenance import write_provenance
from stages.targets.hailo import hef
from stages.targets.hailo.folders import HAR, NMS_CONFIG, RECIPE, SCRIPT, copy_present, optimize_folder, parse_folder
from stages.targets.hailo.network import Network
from stages.targets.hailo.nx import check_one_input, prepare_for_nx
from stages.targets.hailo.sdk import session
from stages.targets.hailo.settings import HailoSettings


def main(job: Job) -> None:
    settings = HailoSettings.of(job)
    arch, out = settings.arch, job.out_folder(job.artifact_folder)
    interface = read_json(job.graph_folder / "interface.json")
    commands = _compile_commands(settings)
    network = Network.load(parse_folder(job))
    if settings.hailo_onnx:
        check_one_input(network)
    with session(job) as sdk:
        runner = sdk.open(optimize_folder(job) / HAR, arch)
        copy_present(sdk.project / optimize_folder(job), sdk.folder, NMS_CONFIG)
        if commands:
            with sdk.doing("reading the compile commands", lambda _: "Check `compile_commands`."):
                runner.load_model_script(commands, append=True)
        with sdk.doing("compiling"):
            content = bytes(runner.compile())
        header = hef.read_header(content)
        hef.check_chip(header, arch)
        (out / "model.hef").write_bytes(content)
        if settings.hailo_onnx:
            with sdk.doing("wrapping the HEF in an ONNX", lambda _: "With `hailo_onnx: false` you get the HEF alone."):
                wrapped = runner.get_hailo_runtime_model()
            onnx.save(prepare_for_nx(wrapped, arch, interface, network), str(out / "model.onnx"))

    recipe = read_json(optimize_folder(job) / RECIPE)
    (out / SCRIPT).write_bytes((optimize_folder(job) / SCRIPT).read_bytes() + commands.encode())
    copy_present(optimize_folder(job), out, NMS_CONFIG)
    copy_present(parse_folder(job), out, "head.onnx*", *([] if recipe["nms"] else ["tail.onnx*"]))
    _write_provenance(job, sdk.version, header, recipe, network)


def _compile_commands(settings: HailoSettings) -> str:
    effort = settings.compiler_optimization_level
    generated = [] if effort is None else [f"performance_param(compiler_optimization_level={effort})"]
    return "".join(f"{command}\n" for command in (*generated, *settings.compile_commands))


def hailort_version(sdk_version: str) -> str:
    """The runtime released with this compiler, and the oldest that is sure to load its HEF."""
    major, minor = (int(part) for part in sdk_version.split(".")[:2])
    return f"4.{minor - 10}" if major == 3 else f"{major}.{minor}"


def _write_provenance(job: Job, sdk_version: str, header: hef.Header, recipe: dict[str, Any], network: Network) -> None:
    settings = HailoSettings.of(job)
    normalized = [each["layer"] for each in recipe["normalizations"]]
    more: dict[str, Any] = {
        "cut": network.cut,
        "pixel_inputs": [port.tensor for port in network.inputs if port.layer in normalized],
        "hailo": {
            "arch": settings.arch,
            "sdk_version": sdk_version,
            "hailort_version": hailort_version(sdk_version),
            "hef_format": header.format_version,
            **recipe,
            "inputs": [asdict(port) for port in network.inputs],
            "outputs": None if recipe["nms"] else [asdict(port) for port in network.outputs],
        },
    }
    if image := settings.sdk.image:
        # Our lock says nothing of what the vendor's image holds.
        more["toolchains"] = {"suite": {"image": image}}
    write_provenance(job, job.out_folder(job.artifact_folder), calibrated=True, **more)
