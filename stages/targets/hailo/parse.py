"""hailo-parse, in the SDK's toolchain: translates the body into a HAR, and finds out how its ends map to the ONNX's."""

import json
import re

import numpy as np

from stages.lib.declare.target import Cut
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.targets.hailo.folders import HAR, parse_folder
from stages.targets.hailo.matching import match_inputs, match_outputs
from stages.targets.hailo.network import End, Network, dataset
from stages.targets.hailo.sdk import session
from stages.targets.hailo.settings import HailoSettings

# HailoRT limits the length of a stream's name, which starts with the network's name.
MAX_NAME_LENGTH = 48


def main(job: Job) -> None:
    settings = HailoSettings.of(job)
    work, out = job.work, job.out_folder(parse_folder(job))
    body = read_json(work / "body.json")
    with session(job) as sdk:
        with sdk.doing(f"starting for {settings.arch}"):
            runner = sdk.client.ClientRunner(hw_arch=settings.arch)
        with sdk.doing("parsing", lambda message: _advice(job, message)):
            runner.translate_onnx_model(
                str(work / "model.onnx"),
                _network_name(job.name),
                start_node_names=_nodes(body["starts"]),
                end_node_names=_nodes(body["ends"]),
            )
            runner.save_har(str(out / HAR))
            model = runner.get_hn_model()

        inputs = match_inputs(model.get_input_layers(), body["starts"])
        tensors = [start["tensor"] for start in body["starts"]]
        probes = [np.load(work / f"probe-starts-{tensors.index(port.tensor)}.npy") for port in inputs]
        batches = [port.to_chip(probe)[None].astype(np.float32) for port, probe in zip(inputs, probes, strict=True)]
        with (
            sdk.doing("running the parsed network"),
            runner.infer_context(sdk.client.InferenceContext.SDK_NATIVE) as context,
        ):
            emulated = sdk.emulate(runner, context, dataset(inputs, batches), batch_size=1)
        expected = [np.load(work / f"probe-ends-{index}.npy") for index in range(len(body["ends"]))]
        outputs = match_outputs(model, body["ends"], emulated, expected)
    Network(inputs, outputs, body["cut"]).save(out)


def _nodes(ends: list[End]) -> list[str]:
    return list(dict.fromkeys(end["node"] for end in ends))


def _network_name(target: str) -> str:
    """The target's name as an identifier, which is what model scripts need."""
    name = re.sub(r"\W", "_", target)[:MAX_NAME_LENGTH]
    return name if name[0].isalpha() else f"net_{name}"


def _advice(job: Job, message: str) -> str:
    cut = {key: value for key, value in (HailoSettings.of(job).cut or Cut()).to_json().items() if value}
    suggested = {
        key: [name.strip() for name in found[1].split(",") if name.strip()]
        for key, side in (("inputs", "start"), ("outputs", "end"))
        if (found := re.search(rf"using these {side} node names:(.+)", message))
    }
    if not suggested:
        return "Leave the nodes that it names to the host, with `cut.outputs` before them or `cut.inputs` after them."
    settings = "".join(f"\n      {key}: {json.dumps(value)}" for key, value in (cut | suggested).items())
    return (
        "It suggests the cut below. Check it before you put it in params.yaml: it can lie in the middle of the "
        f"network, and leave most of the work to the host.\n\nhailo:\n  {json.dumps(job.name)}:\n    cut:{settings}"
    )
