from stages.lib.core.console import say
from stages.lib.core.files import checked_path, read_json, write_json
from stages.lib.core.job import Job, run
from stages.lib.graph import io
from stages.prepare.canonical import prepare
from stages.prepare.settings import PrepareSettings


def main(job: Job) -> None:
    source = read_json(job.plan_folder / "source.json")
    files = [checked_path(entry) for entry in (source, *source["external"])]
    prepared = prepare(io.load(files[0]), PrepareSettings.of(job), source["path"])

    out = job.out_folder(job.graph_folder)
    io.save(prepared.model, out / "model.onnx")
    write_json(out / "interface.json", prepared.interface)
    write_json(out / "names.json", prepared.aliases)
    write_json(out / "source.json", source | {"size_bytes": sum(file.stat().st_size for file in files)})
    inputs = ", ".join(f"{spec['name']} {spec['dtype']} {spec['shape']}" for spec in prepared.interface["inputs"])
    say(f"{len(prepared.model.graph)} nodes, with the source's outputs. Inputs: {inputs}")


if __name__ == "__main__":
    run(main)
