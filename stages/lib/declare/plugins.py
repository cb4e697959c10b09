"""Finds the targets and the tasks, each of which is a folder, so that no other code has to list them.

A job's code hash follows the calls of `target_module` and `task_module`, so write the module's name out in the call.
"""

from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


def target_names() -> list[str]:
    return _folders_with("targets", "declaration")


def task_names() -> list[str]:
    return _folders_with("tasks", "settings")


def target_module(section: str, module: str) -> Any:
    """None if the target has no such module."""
    return _load("targets", section, module)


def task_module(task_type: str, module: str) -> Any:
    """None if the task has no such module."""
    return _load("tasks", task_type, module)


def _folders_with(kind: str, module: str) -> list[str]:
    return sorted(path.parent.name for path in ROOT.glob(f"{kind}/*/{module}.py"))


def _load(kind: str, name: str, module: str) -> Any:
    path = ROOT / kind / name / module
    if not (path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()):
        return None
    # Not importlib, which would pass over the importer that an export gives its code.
    return __import__(f"stages.{kind}.{name}.{module}", fromlist=["__name__"])
