from stages.lib.step.console import say
from stages.lib.step.job import Job, run
from stages.report.page import page
from stages.report.results import load_models
from stages.report.settings import ReportSettings


def main(job: Job) -> None:
    """A failed verdict fails no stage, or `dvc exp run` would throw the experiment away."""
    settings = ReportSettings.of(job)
    models, asked = load_models(settings, job.stale, job.bases), settings.page.images
    for name, with_images in (("index", asked is not False), ("shared", asked is True)):
        job.out_file(f"report/{name}.html").write_bytes(page(models, with_images).encode(errors="replace"))
    say("The report is report/index.html.")


if __name__ == "__main__":
    run(main)
