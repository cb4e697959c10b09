"""Serves projects whose pipeline comes from edgekiln 0.1 (job protocol 1).

That pipeline declares nothing about its targets, tasks or toolchains, so the host supplies what a later one would say.
This is the only module of the host that may name a target or a task.
"""

from pathlib import Path
from typing import Any

from edgekiln import bundled

PROTOCOL = 1

PREFLIGHTS = {"hailo": "Hailo"}
# A model's plan also lists these settings of its targets, and a change to one target's concerns no other.
PLAN_KEYS_OF_TARGETS = ("files", "hailo_levels")

_TITLES = {"cut": "Cut", "quantize": "ONNX", "coreml": "Core ML", "hailo": "Hailo"}
_DESCRIBED_TOOLCHAINS = ("hailo8", "hailo10", "coreml-torch")
_MODULES = {
    "stages.tools.inspect": "stages.inspect",
    "stages.tools.verify": "stages.verify",
    "stages.tools.schema": "stages.config.schema",
}


def module_in(code_root: Path, module: str) -> str:
    """The name that one of today's modules has in the code under `code_root`."""
    is_released = (code_root / "stages/core/job.py").is_file() and not (code_root / "stages/lib/core/job.py").is_file()
    return _MODULES.get(module, module) if is_released else module


def needs(stage: str) -> dict[str, bool]:
    """What a job of protocol 1 would have under `needs`."""
    return {"quiet": stage == "benchmark", "data": stage == "plan", "review": stage == "report"}


def described_target(target: dict[str, Any]) -> dict[str, Any]:
    """An entry of the report job's `targets`, with the fields that protocol 1 lacks."""
    section = target["section"]
    return {"title": _TITLES.get(section, section), "reproducible": section != "hailo", "caveat": "", **target}


def toolchain_manifest(name: str) -> Path | None:
    """A toolchain.toml for a released toolchain, which has none: that of today's toolchain of the same name."""
    return bundled.pipeline_root() / "docker" / name / "toolchain.toml" if name in _DESCRIBED_TOOLCHAINS else None


def is_licensed(toolchain: str) -> bool:
    """Also true of a user's copy of such a toolchain, whose image must not be shared either."""
    return toolchain.startswith("hailo")
