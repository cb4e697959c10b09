"""Models whose inputs are not one colour image, and samples for them."""

from PIL import Image, ImageOps

from tests.support.models import parse

FOLDERS = {"left": "data/left", "right": "data/right"}


def stereo(right=(1, 3, 8, 8)):
    return parse(
        f"""g (float[1, 3, 8, 8] left, float{list(right)} right) => (float[1, 4, 4, 4] y) {{
            a = Conv <strides = [2, 2]> (left, w1)
            b = Conv <strides = [{right[2] // 4}, {right[2] // 4}]> (right, w2)
            y = Add(a, b)
        }}""",
        w1=(4, 3, 1, 1),
        w2=(4, right[1], 1, 1),
    )


def four_channels():
    return parse(
        """g (float[1, 8, 8, 4] image) => (float[1, 5, 6, 6] y) {
            planes = Transpose <perm = [0, 3, 1, 2]> (image)
            y = Conv(planes, w)
        }""",
        w=(5, 4, 3, 3),
    )


def add_pairs(project, count=10):
    """Each right image is the negative of the left one, so that a wrong pair shows."""
    project.add_images(FOLDERS["left"], count, (8, 8))
    (project.root / FOLDERS["right"]).mkdir()
    for file in (project.root / FOLDERS["left"]).iterdir():
        ImageOps.invert(Image.open(file)).save(project.root / FOLDERS["right"] / file.name)
    return FOLDERS
