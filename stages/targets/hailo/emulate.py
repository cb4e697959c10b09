"""evaluate-hailo, beside the SDK: runs the holdout through the emulator of the quantized network."""

import math

import numpy as np

from stages.lib.core.console import say
from stages.lib.core.job import Job, run
from stages.targets.hailo.folders import HAR, optimize_folder, parse_folder
from stages.targets.hailo.network import Network, dataset
from stages.targets.hailo.sdk import session
from stages.targets.hailo.settings import HailoSettings
from stages.targets.hailo.stacks import Stack

# Each call takes seconds to start, and returns all its outputs at once. This many values are 512 MB.
VALUES_PER_CALL = 128 << 20


def main(job: Job) -> None:
    settings = HailoSettings.of(job)
    network = Network.load(parse_folder(job))
    inputs = [Stack(job, "input", port.index) for port in network.inputs]
    total, batch_size = len(inputs[0]), settings.batch_size
    values = sum(math.prod(port.chip_shape) for port in (*network.inputs, *network.outputs))
    per_call = max(1, VALUES_PER_CALL // (values * batch_size)) * batch_size
    with session(job) as sdk:
        runner = sdk.open(optimize_folder(job) / HAR, settings.arch)
        with sdk.doing("emulating"), runner.infer_context(sdk.client.InferenceContext.SDK_QUANTIZED) as context:
            for start in range(0, total, per_call):
                stop = min(start + per_call, total)
                say(f"emulating samples {start + 1} to {stop} of {total}")
                samples = dataset(network.inputs, [stack.read(start, stop).astype(np.float32) for stack in inputs])
                for index, output in enumerate(sdk.emulate(runner, context, samples, min(batch_size, stop - start))):
                    Stack(job, "output", index).append(output.astype(np.float32, copy=False), total)


if __name__ == "__main__":
    run(main)
