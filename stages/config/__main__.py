from pathlib import Path

from stages.config.document import Document
from stages.config.params import validate
from stages.config.pipeline import all_jobs
from stages.lib.core.console import warn
from stages.lib.core.files import write_json
from stages.lib.core.job import Job, run


def main(job: Job) -> None:
    document = Document.read(Path("params.yaml"))
    params = validate(document)
    for key, message in params.warnings():
        warn(f"{document.locate(key)}: {message}")

    for spec in all_jobs(params, job.settings["toolchains"]):
        file = f"{spec['stage']}/{spec['name']}.json" if spec["name"] else f"{spec['stage']}.json"
        write_json(job.out_file(f"build/config/{file}"), spec)
    # `report` depends on build/results, so the folder must exist even in a project with no target.
    write_json(job.out_file("build/results/_index.json"), [name for name, _ in params.targets()])


if __name__ == "__main__":
    run(main)
