from stages.lib.core.console import say, warn
from stages.lib.core.job import Job, run
from stages.report.page import page
from stages.report.results import load_models
from stages.report.settings import ReportSettings


def main(job: Job) -> None:
    """A failed gate fails no stage, or `dvc exp run` would throw the experiment away."""
    models = load_models(ReportSettings.of(job))
    job.out_file("report/index.html").write_bytes(page(models).encode(errors="replace"))
    for target in (target for model in models for target in model.targets):
        for verdict in target.verdicts:
            if not verdict.passed:
                warn(f"{target.name} fails its gate on {verdict.metric}. `edgekiln check` has the figures.")
    say("The report is report/index.html.")


if __name__ == "__main__":
    run(main)
