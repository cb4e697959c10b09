import re
from pathlib import Path

from stages.config.document import Document
from stages.config.jobs import all_jobs
from stages.config.params import validate
from stages.lib.declare.errors import UserError, listing
from stages.lib.step.console import warn
from stages.lib.step.files import read_text, write_json
from stages.lib.step.job import Job


def main(job: Job) -> None:
    document = Document.read(Path("params.yaml"))
    params = validate(document)
    for key, message in params.warnings():
        warn(f"{document.locate(key)}: {message}")

    specs = list(all_jobs(params, job.settings["toolchains"], job.settings.get("export")))
    _check_dvc_yaml({spec["stage"] for spec in specs})
    for spec in specs:
        file = f"{spec['stage']}/{spec['name']}.json" if spec["name"] else f"{spec['stage']}.json"
        write_json(job.out_file(f"build/config/{file}"), spec)
    # `report` depends on build/results, so the folder must exist even in a project with no target.
    write_json(job.out_file("build/results/_index.json"), list(params.targets))


def _check_dvc_yaml(stages: set[str]) -> None:
    """DVC would pass over a target whose stages it does not know, and say that all is up to date."""
    if not (file := Path("dvc.yaml")).is_file():
        return
    if missing := sorted(stages - set(re.findall(r"edgekiln run ([\w-]+)", read_text(file)))):
        raise UserError(
            f"dvc.yaml has no stage {listing(missing)}, which params.yaml needs. After you add a target's folder, "
            "run `python -m stages.tools.schema.dvc_yaml > dvc.yaml`. Otherwise, run `edgekiln upgrade`."
        )
