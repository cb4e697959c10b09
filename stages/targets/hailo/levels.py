"""How many calibration images each of Hailo's optimization levels needs.

With too few the compiler still succeeds, and the HEF is merely wrong.
"""

from stages.lib.declare.target import SampleMinimum

# By level: the fewest images accepted, and the fewest accepted without a warning.
FEWEST_IMAGES = {0: 1, 1: 1, 2: 256, 3: 256, 4: 1024}
ADVISED_IMAGES = {0: 64, 1: 64, 2: 1024, 3: 256, 4: 1024}


def sample_minimum(level: int, model: str, target: str) -> SampleMinimum | None:
    if FEWEST_IMAGES[level] == 1:
        return None
    remedy = f"{_get_more(model)}, or lower `hailo.{target}.optimization_level`."
    return SampleMinimum(count=FEWEST_IMAGES[level], reason=f"optimization level {level}", remedy=remedy)


def too_few_images(count: int, level: int, model: str) -> str | None:
    """A warning, if the level takes this many but expects more."""
    if count >= (advised := ADVISED_IMAGES[level]):
        return None
    return f"{count} images are few for optimization level {level}, which expects {advised}. {_get_more(model)}."


def levels_short_of_images(count: int) -> list[str]:
    """Warnings for a folder of images that has no target yet."""
    found = []
    if count < ADVISED_IMAGES[0]:
        found.append(f"{count} images are few for any optimization level. Use at least {ADVISED_IMAGES[0]}.")
    if refused := [level for level, fewest in FEWEST_IMAGES.items() if count < fewest]:
        first = refused[0]
        found.append(
            f"{count} images allow optimization levels up to {first - 1}; {first} needs {FEWEST_IMAGES[first]}."
        )
    return found


def _get_more(model: str) -> str:
    return f"Add images to `models.{model}.images`, or raise its `samples`"
