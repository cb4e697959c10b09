"""The manifest's `parts`: the head, the body and the tail, each with its inputs and outputs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from stages.lib.declare.deployment import Deployment, Port
from stages.lib.graph.session import Chain
from stages.lib.step.predictor import Arrays, Decoded

ONNX_RUNTIME: dict[str, Any] = {
    "name": "ONNX Runtime",
    "packages": ["onnxruntime"],
    "system_packages": False,
    "notes": [],
}


def describe_parts(
    folder: Path,
    interface: Mapping[str, Any],
    deployment: Deployment,
    body_files: list[str],
    feeds: Arrays,
    body_outputs: Arrays,
) -> list[dict[str, Any]]:
    """Shapes and types are those of a real run, but for the sides that the source leaves to the data."""
    chain, cut = Chain.load(folder), deployment.provenance.get("cut") or {}
    inputs = chain.before(feeds)
    tensors = inputs | chain.after(feeds, body_outputs) | body_outputs
    declared = {each["name"]: each["shape"] for each in interface["outputs"] if each["shape"] is not None}
    layouts = {image["name"]: image["layout"] for image in interface["images"]}

    def ports(names: Iterable[str]) -> list[Port]:
        return [
            Port(
                name=name,
                tensor=name,
                dtype=tensors[name].dtype.name,
                shape=declared.get(name, list(tensors[name].shape)),
                layout=layouts.get(name),
            )
            for name in names
        ]

    def part(role: str, files: list[str], ins: list[Port], outs: list[Port], needed: bool) -> dict[str, Any]:
        sides = {"inputs": [port.to_json() for port in ins], "outputs": [port.to_json() for port in outs]}
        return {"role": role, "files": files, "needed": needed, **sides}

    body_inputs = deployment.inputs(ports(cut.get("inputs") or (chain.head.outputs if chain.head else feeds)))
    parts = [part("body", body_files, body_inputs, deployment.outputs(ports(body_outputs)), True)]
    for place, role, session in ((0, "head", chain.head), (2, "tail", chain.tail)):
        if session and not (role == "tail" and isinstance(body_outputs, Decoded)):
            needed = bool(cut.get(f"{role}_nodes", 1))
            parts.insert(place, part(role, [f"{role}.onnx"], ports(session.inputs), ports(session.outputs), needed))
    return parts
