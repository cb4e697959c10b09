"""A maker's ready-made image of a licensed SDK, which `sdk.image` pins.

Docker's classic store and its containerd store give one image different ids. So the pin is either an id, or a hash of
what both stores agree on: the image's layers and its environment.
"""

import hashlib
import json

from edgekiln.errors import UserError
from edgekiln.toolchain.engine import Engine
from edgekiln.toolchain.spec import Toolchain


def find_sdk_image(engine: Engine, toolchain: Toolchain) -> str:
    """The id under which this engine has the image."""
    pin, sdk = toolchain.tag, toolchain.licensed_sdk
    if engine.has(pin):
        return pin
    images = sorted(set(engine.ask("images", "--quiet", "--no-trunc").stdout.split()))
    if found := _by_content_pin(engine, images).get(pin):
        return found
    raise UserError(
        f"{engine.program} has no image {pin}, which `sdk.image` names. Download the {sdk.image_title} for "
        f"{sdk.hardware} from {sdk.download}, and load it with `{engine.program} load`. If it is loaded already, this "
        "engine may give it another id: `edgekiln toolchain pin IMAGE` prints a value that holds on every engine."
    )


def content_pin(engine: Engine, image: str) -> str:
    for pin in _by_content_pin(engine, [image]):
        return pin
    raise UserError(f"{engine.program} has no image {image}. `{engine.program} images` lists those that it has.")


def _by_content_pin(engine: Engine, images: list[str]) -> dict[str, str]:
    found = {}
    for record in json.loads(engine.ask("image", "inspect", "--", *images).stdout.strip() or "[]"):
        content = [record["RootFS"].get("Layers") or [], (record.get("Config") or {}).get("Env") or []]
        found[f"sha256:{hashlib.sha256(json.dumps(content).encode()).hexdigest()}"] = record["Id"]
    return found
