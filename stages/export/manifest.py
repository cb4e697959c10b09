"""The entries of manifest.json that say how to feed the model, run its parts and read its outputs.

manifest.schema.json describes each.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from stages.lib.declare.deployment import Deployment, Port
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.stage import PRIVATE
from stages.lib.graph.session import Chain
from stages.lib.samples.functions import load_function
from stages.lib.samples.preprocessing import ImageInput, image_inputs
from stages.lib.step.files import read_json
from stages.lib.step.job import Job
from stages.lib.step.predictor import Arrays, Decoded

ONNX_RUNTIME: dict[str, Any] = {
    "name": "ONNX Runtime",
    "packages": ["onnxruntime"],
    "system_packages": False,
    "notes": [],
}


def processing_entries(job: Job) -> dict[str, Any]:
    """All that `Processing` reads."""
    interface, holdout = read_json(job.graph_folder / "interface.json"), read_json(job.plan_folder / "holdout.json")
    source = read_json(job.graph_folder / "source.json")
    return {
        "source": {"path": source["path"], "sha256": source["sha256"], **interface},
        "preprocess": {"settings": job.preprocess.to_json(), "steps": list(_steps(job.preprocess, interface))},
        "decoding": {"settings": job.task.to_json()},
        "classes": _class_names(job, holdout),
        "functions": exported_functions(job),
    }


def _class_names(job: Job, holdout: Mapping[str, Any]) -> list[str]:
    if job.task.names:
        return job.task.names
    names = {int(index): name for index, name in ((holdout.get("labels") or {}).get("names") or {}).items()}
    return [names.get(index, f"class {index}") for index in range(max(names, default=-1) + 1)]


def _steps(preprocess: Preprocess, interface: Mapping[str, Any]) -> Iterator[str]:
    images = image_inputs(interface, preprocess)
    if not images and not preprocess.function:
        yield "The model takes arrays, as `source.inputs` lists them."
        return
    subject = "each input's image" if len(images) > 1 else "the image"
    mode = "RGBA" if preprocess.channels == 4 else "RGB"
    yield f"Decode {subject} to 8-bit {mode}" + (", upright by its EXIF orientation." if preprocess.exif else ".")
    white = f"{preprocess.white:g}" if preprocess.white else "its white, which is 65535 for 16 bits"
    yield f"An image of over 8 bits keeps them: multiply it by 255 and divide it by {white}, in floats."
    if preprocess.function:
        yield f"Call {preprocess.function} on that, as height x width x channels. It gives the model's inputs."
    for image in () if preprocess.function else images.values():
        yield from _resizing(preprocess, *image.size)
        yield from _normalising(preprocess, image)
    for each in interface["inputs"]:
        if "from" in each:
            yield f"Give the input {each['name']!r} zeros for a first frame, and then the last output {each['from']!r}."
        elif "range" in each:
            yield f"Give the input {each['name']!r} a value from {each['range'][0]} to {each['range'][1]}."
        elif "value" in each:
            yield f"Give the input {each['name']!r} its `value` from `source.inputs`."


def _resizing(preprocess: Preprocess, height: int, width: int) -> Iterator[str]:
    library, _, name = preprocess.interpolation.rpartition("-")
    how = f"with Pillow's {name} filter, which antialiases" if library else f"with OpenCV's {name} interpolation"
    if preprocess.resize == "stretch":
        yield f"Resize the image to a width of {width} and a height of {height}, {how}."
    elif preprocess.resize == "letterbox":
        yield f"Scale the image by min({width} / width, {height} / height), rounding each side, {how}."
        place = "in the middle (round the offsets down)" if preprocess.align == "center" else "at the top left"
        yield f"Put it {place} of a canvas {width} wide and {height} high, with the value {preprocess.pad} all over."
    else:
        scale = f"until its short side is {preprocess.short_side}, rounding the other"
        cover = f"by max({width} / width, {height} / height), rounding each side down"
        yield f"Scale the image {scale if preprocess.short_side else cover}, {how}."
        yield f"Crop the middle, {width} wide and {height} high (round the offsets down)."


def _normalising(preprocess: Preprocess, image: ImageInput) -> Iterator[str]:
    if image.color == "gray":
        yield "Make it gray: 0.299 R + 0.587 G + 0.114 B, rounded."
    elif image.color.startswith("bgr"):
        yield f"Order the channels as {image.color.upper()}."
    if image.is_float:
        yield (
            f"Compute (pixel - {preprocess.mean}) / {preprocess.std} for each channel, from pixels in 0-255. "
            "Skip this for an input that has `pixels: true`."
        )
    yield f"That is the tensor {image.name!r}, as {image.dtype} in {image.layout.upper()} order."


def exported_functions(job: Job) -> dict[str, Any]:
    """The manifest's `functions`."""
    used = {spec.rpartition(":")[0] for spec in (job.preprocess.function, job.task.function) if spec}
    planned, private = read_json(job.plan_folder / "holdout.json")["functions"], _private(job)
    return {
        file: entry | {"external": [each for each in entry["external"] if each["path"] not in private]}
        for file, entry in planned.items()
        if file in used
    }


def load_exported(job: Job, spec: str) -> Callable[..., Any]:
    """It is stopped if it reads a file that the export leaves out, since it would then fail on a device."""
    refusals = {
        path: f"which is {nature}. Samples and labels are never exported, so put what the function needs in a file "
        "of its own."
        for path, nature in _private(job).items()
    }
    return load_function(spec, exported_functions(job), refusals=refusals)


def _private(job: Job) -> dict[str, str]:
    return read_json(Path(PRIVATE.format(model=job.model)))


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
