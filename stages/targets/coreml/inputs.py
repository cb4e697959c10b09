"""Turns a sample into inputs for the ONNX body and for the package."""

import numpy as np

from stages.lib.graph.session import Chain
from stages.lib.samples.samples import Sample, Samples
from stages.targets.coreml.features import Arrays, Features


def package_inputs(sample: Sample, samples: Samples, chain: Chain, features: Features) -> tuple[Arrays, Arrays]:
    """The body's inputs, and the package's. With an image input, both are made of the same 8-bit pixels."""
    tensors = chain.before(sample.feeds)
    pixels: dict[str, np.ndarray] = {name: samples.pixels_of(sample, name) for name in features.pixel_inputs}
    normalised = {name: samples.normalise(each, name) for name, each in pixels.items()}
    return tensors | normalised, features.feed(tensors | pixels)
