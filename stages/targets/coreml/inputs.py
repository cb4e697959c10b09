"""From a sample to what the body and the package are each given."""

import numpy as np

from stages.lib.core.errors import UserError
from stages.lib.graph.chain import Chain
from stages.lib.samples.samples import Sample, Samples
from stages.targets.coreml.features import Arrays, Features


def package_inputs(sample: Sample, samples: Samples, chain: Chain, features: Features) -> tuple[Arrays, Arrays]:
    """The body's inputs, and the package's. With an image input, both are of the same 8-bit pixels."""
    tensors = chain.before(sample.feeds)
    image = next((feature for feature in features.inputs if feature.color), None)
    if image is None:
        return tensors, features.feed(tensors, None)
    channels_first = samples.interface["image"]["layout"].endswith("chw")
    is_float = np.dtype(image.tensor_dtype).kind == "f"
    mean, std = (
        np.array(each, np.float32)
        for each in ((samples.preprocess.mean, samples.preprocess.std) if is_float else (0, 1))
    )
    if sample.pixels is not None:
        pixels = sample.pixels
    else:
        # An array file, or noise, holds the input as it is after normalisation.
        tensor = tensors[image.tensor].reshape(image.tensor_shape[-3:])
        pixels = (tensor.transpose(1, 2, 0) if channels_first else tensor) * std + mean
        if not samples.synthetic and not -1 < pixels.min() <= pixels.max() < 256:
            raise UserError(
                f"`input: image`: by `preprocess.mean` and `std`, {sample.name} holds pixels from {pixels.min():.4g} "
                f"to {pixels.max():.4g}, not 0 to 255. Set those two as they were when the file was made."
            )
    pixels = np.rint(pixels).clip(0, 255).astype(np.float32)
    normalised = (pixels - mean) / std
    tensors[image.tensor] = image.to_tensor(normalised.transpose(2, 0, 1) if channels_first else normalised)
    return tensors, features.feed(tensors, pixels)
