"""evaluate-hailo, in the onnx toolchain: writes the holdout as the HEF takes it."""

from stages.lib.core.files import read_json
from stages.lib.core.job import Job, run
from stages.lib.samples.samples import Samples
from stages.targets.hailo.feed import Normalization, write_inputs
from stages.targets.hailo.folders import RECIPE, optimize_folder, parse_folder
from stages.targets.hailo.network import Network
from stages.targets.hailo.settings import HailoSettings


def main(job: Job) -> None:
    samples = Samples.of(job, "holdout", HailoSettings.of(job).holdout_samples)
    on_chip = read_json(optimize_folder(job) / RECIPE)["normalization"]
    write_inputs(job, Network.load(parse_folder(job)), samples, Normalization(**on_chip) if on_chip else None)


if __name__ == "__main__":
    run(main)
