"""The packages that an export needs, found from what its code imports, at the versions that scored it."""

import ast
import re
from collections.abc import Iterable, Iterator
from importlib.metadata import packages_distributions
from pathlib import Path

from stages.lib.declare.deployment import Deployment

SCORING_TOOLCHAIN = "onnx"
FOR_IMAGES = ("numpy", "opencv-python-headless", "pillow")


class Packages:
    """`toolchain` is the one in which the target's predictor ran, if it has one of its own."""

    def __init__(self, toolchain: str | None) -> None:
        self._shared, self._own = _pins(SCORING_TOOLCHAIN), _pins(toolchain or SCORING_TOOLCHAIN)
        self._installed = packages_distributions()

    def imported_by(self, files: Iterable[Path]) -> list[str]:
        """Those beyond FOR_IMAGES. A package of another toolchain is found only if it is named like its module."""
        modules = {module for file in files if file.suffix == ".py" for module in _imports(file)}
        names = {_canonical(name) for module in modules for name in (module, *self._installed.get(module, ()))}
        return sorted(names & (self._shared.keys() | self._own.keys()) - set(FOR_IMAGES))

    def write(self, folder: Path, packages: Iterable[str], deployment: Deployment) -> None:
        """constraints.txt pins what the packages bring with them, and installs nothing by itself."""
        wanted = {*FOR_IMAGES, *packages}
        needs_own = self._own.keys() & wanted - self._shared.keys()
        pins, other_pins = {**self._shared, **(self._own if needs_own else {})}, deployment.pins()

        def pinned(names: Iterable[str]) -> Iterator[str]:
            for name in sorted(names):
                if name in other_pins and name in pins and (python := deployment.pins_below_python):
                    yield f'{name}=={other_pins[name]}; python_version < "{python}"'
                    yield f'{name}=={pins[name]}; python_version >= "{python}"'
                else:
                    yield f"{name}=={other_pins.get(name) or pins[name]}"

        notes = ["These have wheels for Python {} to {}.".format(*deployment.pythons), *deployment.notes()]
        lines = [*(f"# {note}" for note in notes), *pinned(wanted & {*pins, *other_pins})]
        (folder / "requirements.txt").write_text("\n".join([*lines, ""]), encoding="utf-8")
        (folder / "constraints.txt").write_text("".join(f"{line}\n" for line in pinned({*pins, *other_pins})))


def _imports(file: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        # A user's file that lies among `function_files`, and that nothing imports.
        return set()
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    parents = [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in (*plain, *parents)}


def _pins(toolchain: str) -> dict[str, str]:
    lock = Path("docker", toolchain, "requirements.txt").read_text(encoding="utf-8")
    return {_canonical(name): version for name, version in re.findall(r"^([\w.-]+)==([^\s;\\]+)", lock, re.MULTILINE)}


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
