from pathlib import Path

from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.step.files import write_json
from stages.lib.step.job import Job, run
from stages.tools.verify.compare import model_differences


def main(job: Job) -> None:
    models = []
    for side in ("project", "rebuild"):
        try:
            models.append(io.load(Path(job.settings[side])))
        except UserError:
            write_json(job.out_file("verify.json"), [f"the {side}'s file is not a whole ONNX model"])
            return
    write_json(job.out_file("verify.json"), list(model_differences(*models)))


if __name__ == "__main__":
    run(main)
