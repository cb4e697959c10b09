"""A model's `preprocess`."""

from typing import Annotated, Literal

from stages.lib.declare.settings import Before, Expecting, Function, Key, KeyProblem, Limits, Positive, Section

MAX_SIDE = 16384

Side = Annotated[int, Limits(gt=0, le=MAX_SIDE)]
Size = Annotated[
    list[Side],
    Limits(min_length=2, max_length=2),
    Before(lambda value: [value, value] if type(value) is int else value),
    Expecting(f"[height, width] or one number for both, from 1 to {MAX_SIDE}"),
]
PerChannel = Annotated[
    float | Annotated[list[float], Limits(min_length=1)],
    Expecting("a number, or a list with one number for each channel"),
]
Layout = Annotated[
    Literal["nchw", "nhwc", "chw", "hwc"], Before(lambda value: value.lower() if isinstance(value, str) else value)
]


class Preprocess(Section):
    resize: Literal["stretch", "letterbox", "crop"] = "stretch"
    """Fit the image to the input: stretch it, scale and pad it, or scale it and take the middle."""
    size: Size | None = None
    """Height and width, or one number for both. Needed where the graph leaves them open. A convolutional model that
    was exported at another size is fitted to this one, or refused with the reason."""
    short_side: Side | None = None
    """For `crop`: the length that the short side is scaled to first. Absent: just enough to cover the input."""
    align: Literal["center", "top-left"] = "center"
    """For `letterbox`: where the image lies."""
    pad: Annotated[int, Limits(ge=0, le=255)] = 114
    """For `letterbox`: the grey level of the padding."""
    interpolation: Literal[
        "nearest", "linear", "area", "cubic", "lanczos", "pil-bilinear", "pil-bicubic", "pil-lanczos"
    ] = "linear"
    """OpenCV's filters, or with `pil-` Pillow's, which torchvision and timm use."""
    color: Literal["rgb", "bgr", "gray", "rgba", "bgra"] = "rgb"
    """The channels that the model expects. `rgba` and `bgra` add the file's fourth channel, such as alpha or depth."""
    mean: PerChannel = 0.0
    """The input is (pixel - mean) / std, with pixels in 0-255, in the order of `color`."""
    std: PerChannel = 255.0
    """See `mean`. An input of integers takes the pixels as they are."""
    white: Positive | None = None
    """For images of over 8 bits: the stored value that counts as a pixel of 255. With 255, values stay as they are
    stored. Absent: 65,535 for 16 bits, and for floats whichever of 1, 255 and 65,535 fits them all."""
    exif: bool = True
    """Turn a photo upright by its EXIF orientation."""
    layout: Layout | None = None
    """The order of the input's axes, where the graph leaves a doubt."""
    function: Function | None = None
    """`FILE.py:NAME`, in place of the keys above: from an RGB array in 0-255 to the input, or to a dict of them.
    With `color: rgba` the array has four channels, and with several image inputs it is a dict of arrays."""

    @property
    def channels(self) -> int:
        return {"gray": 1, "rgba": 4, "bgra": 4}.get(self.color, 3)

    def validate(self) -> None:
        for resize, keys in (("crop", ["short_side"]), ("letterbox", ["align", "pad"])):
            if self.resize != resize and (idle := self.changed(*keys)):
                raise KeyProblem(idle[0], f"this applies only to `resize: {resize}`. Set that, or remove this key.")
        if self.function and (idle := self.changed("resize", "interpolation", "mean", "std")):
            raise KeyProblem(idle[0], "`function` does all the preprocessing, so this would be ignored. Remove one.")
        channels = self.channels
        for key, value in (("mean", self.mean), ("std", self.std)):
            if isinstance(value, list) and len(value) not in (1, channels):
                raise KeyProblem(key, f"`color: {self.color}` has {channels} channel(s), and this has {len(value)}.")
        if 0 in (self.std if isinstance(self.std, list) else [self.std]):
            raise KeyProblem("std", "pixels are divided by this, so it cannot be 0. Use 1 to leave them as they are.")

    def warnings(self) -> list[tuple[Key, str]]:
        std = self.std if isinstance(self.std, list) else [self.std]
        if max(std) < 1:
            return [
                (("std",), "`mean` and `std` apply to pixels in 0-255. If these are for 0-1, multiply both by 255.")
            ]
        return []
