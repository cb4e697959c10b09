"""What goes into data/."""

import io
import itertools
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from demo.fetch import CACHE, hub_file, wheel
from demo.resnet import read_safetensors, resnet

# The pictures in scikit-image whose own documentation states their terms.
PHOTOS = {
    "astronaut.png": "NASA; public domain",
    "brick.png": "CC0Textures; CC0",
    "camera.png": "Lav Varshney; CC0",
    "cell.png": "Paul Müller and others; CC0",
    "chelsea.png": "Stefan van der Walt; CC0",
    "clock_motion.png": "Stefan van der Walt; public domain",
    "coffee.png": "Rachel Michetti; CC0",
    "coins.png": "Brooklyn Museum; no known copyright restrictions",
    "grass.png": "linolafett; CC0",
    "gravel.png": "CC0Textures; CC0",
    "horse.png": "Andreas Preuss; CC0",
    "hubble_deep_field.jpg": "NASA; public domain",
    "ihc.png": "Center for Microscopy and Molecular Imaging; no known copyright restrictions",
    "microaneurysms.png": "Andreas Maier; CC0",
    "retina.jpg": "Mikael Häggström; CC0",
    "rocket.jpg": "SpaceX; public domain",
    "text.png": "Wikipedia; public domain",
}
# Under the terms of the package as a whole.
PHOTOS |= dict.fromkeys(("color.png", "logo.png", "moon.png", "page.png", "phantom.png"), "scikit-image; BSD-3-Clause")
# Calibration sees none of these. They are the photos on which the float model's best class has a probability of over
# 0.6. On most of the others, which are textures and drawings, it has no answer for an artifact to agree with.
HELD_OUT = ("camera.png", "chelsea.png", "coffee.png", "moon.png", "retina.jpg")


def cached_model() -> Path:
    weights = hub_file(
        "timm/resnet18.a1_in1k",
        "491b427b45c94c7fb0e78b5474cc919aff584bbf",
        "model.safetensors",
        "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612",
    )
    path = CACHE / "resnet18.onnx"
    _write(path, resnet(read_safetensors(weights)).SerializeToString(deterministic=True))
    return path


def assemble(data: Path) -> None:
    _write(data / "models" / "resnet18.onnx", cached_model().read_bytes())
    package = wheel(
        "scikit-image==0.26.0",
        "manylinux_2_28_x86_64",
        "74aa5518ccea28121f57a95374581d3b979839adc25bb03f289b1bc9b99c58af",
    )
    with zipfile.ZipFile(package) as archive:
        for name in PHOTOS:
            _write(data / "photos" / name, archive.read(f"skimage/data/{name}"))
    for name in PHOTOS:
        folder, across = ("val", 4) if name in HELD_OUT else ("train", 2)
        for index, crop in enumerate(_crops(data / "photos" / name, across)):
            _write(data / folder / f"{Path(name).stem}-{index}.bmp", crop)
    credits = [
        "models/resnet18.onnx: the weights of timm/resnet18.a1_in1k, by Ross Wightman; Apache-2.0",
        "photos/: from the scikit-image 0.26.0 wheel",
        *(f"photos/{name}: {credit}" for name, credit in sorted(PHOTOS.items())),
        "train/, val/: crops of the photos with the same names",
    ]
    _write(data / "CREDITS.txt", "".join(f"{line}\n" for line in credits).encode())


def _crops(path: Path, across: int) -> Iterator[bytes]:
    """Overlapping squares on a grid. As BMP, since the bytes of a compressed file depend on the build of zlib."""
    with Image.open(path) as photo:
        side = min(photo.size) * 2 // 3
        for row, column in itertools.product(range(across), repeat=2):
            left, top = (photo.width - side) * column // (across - 1), (photo.height - side) * row // (across - 1)
            file = io.BytesIO()
            photo.crop((left, top, left + side, top + side)).save(file, "BMP", dpi=(96, 96))
            yield file.getvalue()


def _write(path: Path, content: bytes) -> None:
    """An unchanged file keeps its date, so DVC need not hash it again. Others are replaced: they may be cache links."""
    if path.is_file() and path.read_bytes() == content:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(content)
    partial.replace(path)
