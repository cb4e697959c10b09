from stages.calibrate.input_check import check_input
from stages.lib.core.console import progress
from stages.lib.core.job import Job, run
from stages.lib.core.parallel import ordered_map
from stages.lib.graph import io
from stages.lib.graph.gatherer import Gatherer
from stages.lib.samples.samples import Samples


def main(job: Job) -> None:
    samples = Samples.of(job, "calibration")
    model = io.load(job.graph_folder / "model.onnx")
    gatherer = Gatherer(model)
    feeds = ordered_map(lambda index: samples.load(index).feeds, range(len(samples)), gatherer.workers)
    statistics = gatherer.gather(
        progress(feeds, len(samples), "calibrating"), [entry["path"] for entry in samples.entries]
    )
    check_input(model.graph, samples.interface, statistics)
    statistics.save(job.out_folder(job.statistics_folder))


if __name__ == "__main__":
    run(main)
