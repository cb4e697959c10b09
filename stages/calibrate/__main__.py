from stages.lib.graph import io
from stages.lib.graph.calibrator import Calibrator
from stages.lib.samples.samples import Samples
from stages.lib.step.console import progress, say
from stages.lib.step.job import Job
from stages.lib.step.parallel import ordered_map


def main(job: Job) -> None:
    samples = Samples.of(job, "calibration")
    model = io.load(job.graph_folder / "model.onnx")
    calibrator = Calibrator(model)
    feeds = ordered_map(lambda index: samples.load(index).feeds, range(len(samples)), calibrator.workers)
    statistics = calibrator.gather(
        progress(feeds, len(samples), "calibrating"), [entry["path"] for entry in samples.entries]
    )
    for name in (image["name"] for image in samples.interface["images"]):
        if fed := statistics.get(name):
            say(f"the input {name!r} ranged from {fed.low:.4g} to {fed.high:.4g}")
    statistics.save(job.out_folder(job.statistics_folder))
