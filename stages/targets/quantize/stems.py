"""Space-to-depth for a first Conv. Integer kernels pay for each position of a window, however few channels there are.

A stride-2 Conv on an image gives the same sums as a stride-1 Conv on the image's 2x2 blocks, with four times the
channels and a window half as wide. The weights are only padded with zeros and rearranged.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class StemFold:
    """Each field has an entry for the rows and one for the columns. It holds no weights, which may yet be rescaled."""

    kernel: np.ndarray
    lead: np.ndarray
    """The zeros that go before the kernel, so that it starts on a block."""
    window: np.ndarray
    before: np.ndarray
    after: np.ndarray
    """The new window and its padding, in blocks."""

    @classmethod
    def of(
        cls, kernel: Sequence[int], before: Sequence[int] | np.ndarray, size: Sequence[int], result: Sequence[int]
    ) -> "StemFold | None":
        """`before` is the Conv's padding at the top and left. None if the blocks do not fit the image."""
        lead = np.array(before) % 2
        window, blocks = (lead + kernel + 1) // 2, (lead + before) // 2
        after = np.array(result) + window - 1 - np.array(size) // 2 - blocks
        return (
            None
            if size[0] % 2 or size[1] % 2 or after.min() < 0
            else cls(np.array(kernel), lead, window, blocks, after)
        )

    def folded(self, weights: np.ndarray) -> np.ndarray:
        """From [outputs, channels, height, width] to [outputs, channels, 2, 2, rows, columns]."""
        padded = np.pad(
            weights, [(0, 0), (0, 0), *zip(self.lead, 2 * self.window - self.lead - self.kernel, strict=True)]
        )
        return padded.reshape(*weights.shape[:2], self.window[0], 2, self.window[1], 2).transpose(0, 1, 3, 5, 2, 4)

    def unfolded(self, weights: np.ndarray) -> np.ndarray:
        (top, left), (bottom, right) = self.lead, self.lead + self.kernel
        padded = weights.reshape(len(weights), -1, 2, 2, *self.window).transpose(0, 1, 4, 2, 5, 3)
        return padded.reshape(len(weights), -1, *(2 * self.window))[:, :, top:bottom, left:right]
