"""hailo-parse, in the SDK's toolchain: translates the body into a HAR, and finds which layer is which ONNX tensor.

The SDK documents neither the order of its emulator's outputs nor the layout of a tensor that is not an image, and
shapes alone are ambiguous: YOLOv8 has an output of 80 x 80 x 80. So outputs are matched by their values.
"""

import json
import re
from collections.abc import Sequence
from itertools import permutations
from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError, listing
from stages.lib.declare.target import Cut
from stages.lib.graph.difference import Difference
from stages.lib.step.console import warn
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.targets.hailo.folders import HAR, parse_folder
from stages.targets.hailo.network import End, Network, Port, dataset, from_chip
from stages.targets.hailo.sdk import session
from stages.targets.hailo.settings import HailoSettings

# HailoRT limits the length of a stream's name, which starts with the network's name.
MAX_NAME_LENGTH = 48
# The relative error up to which the float emulator is taken to compute the same tensor.
SAME = 0.05
# Above this rank, only the usual layouts are tried.
MAX_PERMUTED_RANK = 6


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


def match_inputs(layers: Sequence[Any], starts: list[End]) -> list[Port]:
    ports = []
    for index, layer in enumerate(layers):
        chip_shape = [int(size) for size in layer.output_shape[1:]]
        named = [start for start in starts if {start["node"], start["tensor"]} & set(layer.original_names or [])]
        fits = (
            (start, axes)
            for start in (*named, *starts[index : index + 1], *starts)
            for axes in _layouts(len(start["shape"]), start["channels_last"])
            if _squeezed([start["shape"][axis] for axis in axes]) == _squeezed(chip_shape)
        )
        if (fit := next(fits, None)) is None:
            raise UserError(
                f"the compiler gave {layer.name} the shape {chip_shape}, which fits none of the body's inputs: "
                f"{_described(starts)}. Start `cut.inputs` at a convolution."
            )
        start, axes = fit
        ports.append(Port(layer.name, index, start["tensor"], start["shape"], start["dtype"], axes, chip_shape))
    if unused := [start for start in starts if start["tensor"] not in {port.tensor for port in ports}]:
        raise UserError(f"the compiler made no input for {_described(unused)}. Start `cut.inputs` at a convolution.")
    return ports


def match_outputs(
    model: Any, ends: list[End], emulated: Sequence[np.ndarray], expected: Sequence[np.ndarray]
) -> list[Port]:
    """`model` is the SDK's; `emulated` and `expected` are its outputs and ONNX Runtime's for one input."""
    producers = [layer.inputs[0] for layer in model.get_output_layers()]
    by_node = {name: layer.name for layer in model.get_real_output_layers() for name in layer.original_names or []}
    ports: list[Port] = []
    for end, reference in zip(ends, expected, strict=True):
        free = [index for index in range(len(emulated)) if index not in {port.index for port in ports}]
        free.sort(key=lambda index: producers[index] != by_node.get(end["node"]))
        index, axes = _closest(end, reference, {index: emulated[index][0] for index in free})
        layer = by_node.get(end["node"], producers[index])
        chip_shape = list(emulated[index].shape[1:])
        ports.append(Port(layer, index, end["tensor"], end["shape"], end["dtype"], axes, chip_shape, end["op"]))
    return ports


def _closest(end: End, reference: np.ndarray, samples: dict[int, np.ndarray]) -> tuple[int, list[int]]:
    candidates = [
        (index, axes)
        for index, sample in samples.items()
        if sample.size == reference.size
        for axes in _layouts(reference.ndim, channels_last=False)
    ]
    if not candidates:
        raise UserError(
            f"the compiler's outputs have the shapes {listing(list(sample.shape) for sample in samples.values())}, "
            f"and none fits {_described([end])}. End `cut.outputs` at a convolution before it."
        )
    errors = [_relative_error(reference, from_chip(samples[index], end["shape"], axes)) for index, axes in candidates]
    if min(errors) > SAME:
        warn(
            f"before any quantization, the compiler's {end['tensor']} differs from the ONNX's by {min(errors):.0%}. "
            "It may have translated a node wrongly: check this target's metrics, and try an earlier `cut.outputs`."
        )
    # The likeliest candidate comes first, and is chosen unless a later one is clearly closer.
    return next(found for found, error in zip(candidates, errors, strict=True) if error <= 2 * min(errors) + 1e-6)


def _layouts(rank: int, channels_last: bool) -> list[list[int]]:
    """Orders of the axes, likeliest first. The SDK moves ONNX's second axis, the channels, to the end."""
    unchanged = list(range(rank))
    moved = [*unchanged[:1], *unchanged[2:], *unchanged[1:2]]
    others = [[0, *rest] for rest in permutations(unchanged[1:])] if 2 < rank <= MAX_PERMUTED_RANK else []
    return [*([unchanged, moved] if channels_last else [moved, unchanged]), *others]


def _relative_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    return 10 ** (-Difference().add(reference, candidate).sqnr_db / 20)


def _squeezed(shape: list[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _described(ends: list[End]) -> str:
    return listing(f"{end['tensor']} {end['shape']}" for end in ends)
