from stages.lib.graph import io
from stages.lib.graph.prepared import OPEN, Prepared
from stages.lib.step.console import say
from stages.lib.step.files import checked_path, read_json
from stages.lib.step.job import Job
from stages.prepare.canonical import prepare
from stages.prepare.settings import PrepareSettings


def main(job: Job) -> None:
    settings, source = PrepareSettings.of(job), read_json(job.plan_folder / "source.json")
    files = [checked_path(entry) for entry in (source, *source["external"])]
    out = job.out_folder(job.graph_folder)
    for folder in [out, out / OPEN] if settings.open_axes else [out]:
        prepared = prepare(io.load(files[0]), settings, source["path"], keep_open=folder != out)
        prepared.source = source | {"size_bytes": sum(file.stat().st_size for file in files)}
        prepared.save(folder)
        if folder == out:
            _announce(prepared, settings, job.model)


def _announce(prepared: Prepared, settings: PrepareSettings, model: str) -> None:
    inputs = ", ".join(f"{spec['name']} {spec['dtype']} {spec['shape']}" for spec in prepared.interface["inputs"])
    say(f"{len(prepared.model.graph)} nodes, with the source's outputs. Inputs: {inputs}")
    if scales := prepared.scales:
        say(
            f"{prepared.source['path']} is quantized, with scales for {len(scales['tensors'])} tensor(s) and "
            f"{len(scales['weights'])} layer(s). edgekiln's INT8 recipe carries those over. Every other target, and "
            "the float model that artifacts are scored beside, is this model without its rounding."
        )
    open_in_source = prepared.interface["open_in_source"]
    if fixed := [axis for axis in open_in_source if axis not in settings.open_axes]:
        say(
            f"note: the dynamic axes of {prepared.source['path']} ({', '.join(fixed)}) are now fixed, so its artifacts "
            "take only the sizes above. To keep them open in ONNX artifacts, set "
            f"`models.{model}.open_axes: [{', '.join(open_in_source)}]`."
        )
