"""The decoding in words, for an export's manifest."""

from collections.abc import Iterator

from stages.lib.scoring.decoding import RUN_LENGTHS, Arrays, Decoding, axes_of, shapes
from stages.tasks.detection.porting import box_steps
from stages.tasks.instances.results import MaskDecoder, find_prototypes
from stages.tasks.instances.settings import InstancesTask


def steps(outputs: Arrays, decoding: Decoding[InstancesTask]) -> Iterator[str]:
    yield from box_steps(MaskDecoder(decoding), outputs, "its mask's coefficients")
    if not decoding.function:
        name, _ = find_prototypes(decoding.chosen(outputs), decoding.input_size)
        axes = axes_of(outputs[name], decoding.input_size, "prototype")
        yield f"{shapes({name: outputs[name]})} is {axes}. A box's map is the sum of these, times its coefficients."
    yield (
        "A map covers the whole input. Resize it bilinearly onto the image. The mask is the pixels within the box "
        f"where it is above {0.5 if decoding.function else 0}."
    )
    yield RUN_LENGTHS
