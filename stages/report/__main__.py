from stages.lib.core.console import say
from stages.lib.core.job import Job, run
from stages.report.page import page
from stages.report.results import load_models
from stages.report.settings import ReportSettings


def main(job: Job) -> None:
    """A failed gate fails no stage, or `dvc exp run` would throw the experiment away."""
    models = load_models(ReportSettings.of(job), job.stale)
    job.out_file("report/index.html").write_bytes(page(models).encode(errors="replace"))
    say("The report is report/index.html.")


if __name__ == "__main__":
    run(main)
