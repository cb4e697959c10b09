"""The keys and the metrics of `task: {type: image}`."""

from dataclasses import field
from typing import Annotated

from stages.lib.declare.metrics import Metric
from stages.lib.declare.settings import KeyProblem, Limits
from stages.lib.declare.task import Task

PSNR = Metric(
    name="psnr_db",
    title="PSNR",
    unit="dB",
    digits=1,
    poor_below=30.0,
    meaning="PSNR and SSIM compare with the float model's picture.",
    in_summary=True,
)
SSIM = Metric(name="ssim", title="SSIM", digits=4, of_float=1.0)


class ImageTask(Task):
    """The output is a picture, as from an upscaler or a denoiser."""

    metrics = (PSNR, SSIM)

    range: Annotated[list[float], Limits(min_length=2, max_length=2)] = field(default_factory=lambda: [0.0, 1.0])
    """The output's values for black and for white."""

    def validate(self) -> None:
        super().validate()
        if self.range[0] >= self.range[1]:
            raise KeyProblem("range", "expected the value for black and then a higher one for white, such as [-1, 1].")


TASK = ImageTask
