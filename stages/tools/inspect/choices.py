"""The common ways to turn an image into a model's input."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from stages.lib.scoring.evidence import IMAGENET, Reading

Keys = dict[str, Any]

UNIT, RAW = {"mean": 0, "std": 255}, {"mean": 0, "std": 1}
_SCALINGS: dict[str, Keys] = {
    "0 to 1": UNIT,
    "0 to 255": RAW,
    "-1 to 1": {"mean": 127.5, "std": 127.5},
    "ImageNet mean and std": IMAGENET,
    "Caffe mean": {"mean": [103.939, 116.779, 123.68], "std": 1},
}
_PIXEL_KEYS = ("color", "mean", "std")


@dataclass(frozen=True)
class Choices:
    image: Mapping[str, Any]
    """The image input, as the interface describes it."""
    normalises_itself: bool

    def pixels(self) -> dict[str, Keys]:
        """By name, the likeliest first."""
        found = dict(self._pixels())
        return dict(sorted(found.items(), key=lambda item: self.normalises_itself and not _has(item[1], RAW)))

    def _pixels(self) -> Iterator[tuple[str, Keys]]:
        scalings = _SCALINGS if self.image["dtype"].startswith("float") else {"0 to 255": {}}
        for name, scaling in scalings.items():
            if self.image["channels"] != 3:
                yield from [] if isinstance(scaling.get("mean"), list) else [(name, scaling)]
                continue
            if name != "Caffe mean":
                yield f"RGB, {name}", scaling
            in_order = {key: value[::-1] for key, value in IMAGENET.items()} if scaling is IMAGENET else scaling
            yield f"BGR, {name}", {"color": "bgr", **in_order}

    def usual(self, reading: Reading) -> tuple[str, Keys]:
        """The name of the pixel values that such a model usually takes, and how it usually fits an image."""
        wanted, pixels = (
            {key: reading.preprocess[key] for key in _PIXEL_KEYS if key in reading.preprocess},
            self.pixels(),
        )
        fitting = (name for name, keys in pixels.items() if keys == wanted and not self.normalises_itself)
        resize = {key: value for key, value in reading.preprocess.items() if key not in _PIXEL_KEYS}
        return next(fitting, next(iter(pixels))), resize or {"resize": "stretch"}


def resize_name(resize: Keys) -> str:
    words = [resize.get("align"), resize.get("interpolation", "").removeprefix("pil-"), resize["resize"]]
    return " ".join(filter(None, words)) + (f" from {resize['short_side']}" if "short_side" in resize else "")


def _has(keys: Keys, wanted: Keys) -> bool:
    return all(keys.get(key) == value for key, value in wanted.items())
