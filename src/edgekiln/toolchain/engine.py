"""The container engine, Docker or Podman, and the choice between it and the local runtime."""

import functools
import hashlib
import json
import subprocess
from dataclasses import dataclass

from edgekiln import environment
from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.programs import capture, last_line
from edgekiln.toolchain.spec import Toolchain

ENGINES = ("docker", "podman")
PLATFORM = "linux/amd64"
BASE_LABEL = "edgekiln.base"
ANSWER_SECONDS = 30


@dataclass(frozen=True)
class Engine:
    program: str

    def ask(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return capture([self.program, *arguments], timeout=ANSWER_SECONDS)

    def trouble(self) -> str | None:
        """Why the engine cannot be used, or None."""
        answer = self.ask("images", "--quiet", "edgekiln-debian")
        return (last_line(answer.stderr) or "it does not answer") if answer.returncode else None

    def has(self, image: str) -> bool:
        return self.base_of(image) is not None

    def base_of(self, image: str) -> str | None:
        """What the image was built on ("" if it does not say), or None if there is no such image."""
        label = f'{{{{with .Config.Labels}}}}{{{{index . "{BASE_LABEL}"}}}}{{{{end}}}}'
        answer = self.ask("image", "inspect", "--format", label, "--", image)
        return None if answer.returncode else answer.stdout.strip().replace("<no value>", "")

    def version(self) -> str:
        """The output of `docker version`, which describes the client, its context and its server."""
        return _version(self)

    def is_podman(self) -> bool:
        """On many systems `docker` is a script that runs Podman."""
        return self.program == "podman" or "podman" in self.version().lower()


@functools.cache
def _version(engine: Engine) -> str:
    return engine.ask("version").stdout


def wanted_runtime() -> str:
    return environment.choice("EDGEKILN_RUNTIME", "auto", *ENGINES, "local")


@functools.cache
def choose_engine(wanted: str) -> Engine | None:
    """The engine to use, or None for the local runtime."""
    if wanted == "local":
        return None
    for program in ENGINES if wanted == "auto" else (wanted,):
        trouble = Engine(program).trouble()
        if trouble is None:
            return Engine(program)
        if wanted != "auto":
            raise UserError(
                f"EDGEKILN_RUNTIME is {program}, which cannot be reached: {trouble}\n"
                "Start it, or set EDGEKILN_RUNTIME=local to build without containers."
            )
        if not trouble.endswith("is not installed"):
            say(f"warning: {program} cannot be reached, so it is not used: {trouble}")
    return None


def current_engine() -> Engine | None:
    return choose_engine(wanted_runtime())


def required_engine(purpose: str) -> Engine:
    engine = current_engine()
    if engine is None:
        raise UserError(f"{purpose} needs Docker or Podman. Start one, and leave EDGEKILN_RUNTIME unset.")
    return engine


def find_sdk_image(engine: Engine, toolchain: Toolchain) -> str:
    """The id under which this engine has a maker's ready-made image, which `sdk.image` pins by an id or by content."""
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
    """Docker's two stores give one image different ids, but agree on its layers and its environment."""
    found = {}
    for record in json.loads(engine.ask("image", "inspect", "--", *images).stdout.strip() or "[]"):
        content = [record["RootFS"].get("Layers") or [], (record.get("Config") or {}).get("Env") or []]
        found[f"sha256:{hashlib.sha256(json.dumps(content).encode()).hexdigest()}"] = record["Id"]
    return found
