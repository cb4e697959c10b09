"""dvc.lock: the hashes that each stage last read and wrote."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Hashes = dict[str, str]


@dataclass(frozen=True)
class Entry:
    inputs: Hashes
    outputs: Hashes


def read_yaml(content: bytes | None) -> dict[str, Any]:
    """Empty for a file that is missing or damaged, which then vouches for nothing."""
    # Every stage imports this module, and few of them read YAML.
    from ruamel.yaml import YAML, YAMLError

    try:
        return dict(YAML(typ="safe").load(content or b""))
    except (YAMLError, TypeError, ValueError):
        return {}


def read_lock(content: bytes | None) -> dict[str, Entry]:
    """By DVC's name for the stage."""
    try:
        return {
            label: Entry(
                *({each["path"]: each.get("md5", "") for each in stage.get(key, [])} for key in ("deps", "outs"))
            )
            for label, stage in read_yaml(content)["stages"].items()
        }
    except (KeyError, TypeError, AttributeError):
        return {}


def content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def folder_md5(files: Mapping[str, str]) -> str:
    """The hash that DVC gives a folder, from those of its files."""
    listing = [{"md5": files[name], "relpath": name} for name in sorted(files)]
    return md5(json.dumps(listing).encode()) + ".dir"
