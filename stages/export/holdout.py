"""For `edgekiln measure --holdout`: lists the samples to send, and scores the outputs that the device sent back."""

from stages.lib.declare.errors import UserError
from stages.lib.graph.session import Chain
from stages.lib.samples.feeder import INPUTS
from stages.lib.scoring.feed import holdout
from stages.lib.scoring.score import score_body
from stages.lib.scoring.store import SampleStore
from stages.lib.step.files import FOLLOWS, FRAME, PAIRED, TIME, files_of, read_json, write_json
from stages.lib.step.job import Job

# The folder of work/ into which the host puts the device's outputs.
FROM_DEVICE = "device"
# A device gets no labels, since its outputs are scored here.
FOR_FEEDING = ("path", "sha256", "region", PAIRED, FRAME, TIME, FOLLOWS, INPUTS)
NOT_OF_A_DEVICE = ("size_bytes", "float_size_bytes", "source_id", "results_id")


def list_holdout(job: Job) -> None:
    drawn = map((samples := holdout(job)).drawn, range(len(samples)))
    entries = [{key: entry[key] for key in FOR_FEEDING if key in entry} for entry in drawn]
    files = {file["path"] for entry in entries for file in files_of(entry)}
    write_json(job.out_file("holdout.json"), {"samples": entries, "files": sorted(files)})


def main(job: Job) -> None:
    samples, store = holdout(job), SampleStore(job.work)
    if (count := len(store.indices(FROM_DEVICE))) != len(samples):
        raise UserError(f"the device sent outputs for {count} of {len(samples)} samples. Nothing was recorded.")
    chain = Chain.load(job.artifact_folder)
    score_body(job, samples, chain, lambda sample: store.read(FROM_DEVICE, sample.index), [], {})
    scores = read_json(job.out_file(f"metrics/{job.name}.json"))
    write_json(job.out_file("scores.json"), {key: scores[key] for key in scores if key not in NOT_OF_A_DEVICE})
