"""Reads an .mlpackage without changing it, and writes one with the same bytes every time."""

import importlib
import json
import platform
import uuid
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from stages.lib.declare.errors import UserError
from stages.targets.coreml.tools import Program, ct

MANIFEST = "Manifest.json"
SPEC = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights"


def check_platform() -> None:
    """Where coremltools has no wheel, it installs without the library that reads and writes weights."""
    try:
        importlib.import_module("coremltools.libmilstoragepython")
    except ImportError:
        raise UserError(
            f"coremltools cannot handle weights on this machine ({platform.system()}, {platform.machine()}). "
            "Run in a container, which is x86-64: EDGEKILN_RUNTIME=docker."
        ) from None


def read_spec(package: Path) -> Any:
    return ct.proto.Model_pb2.Model.FromString((package / SPEC).read_bytes())


def read_program(package: Path) -> Program:
    """The network, without any NMS stage. MLModel is not used, as it would rewrite the manifest."""
    from coremltools.converters.mil.frontend.milproto.load import load

    try:
        spec = read_spec(package)
        network = spec.pipeline.models[0] if spec.HasField("pipeline") else spec
        return load(network, network.specificationVersion, str(package / WEIGHTS))
    except (DecodeError, OSError, RuntimeError, ValueError, IndexError) as error:
        raise UserError(
            f"{package} is damaged: {str(error).strip()[:200]}. Run `dvc checkout --force` to restore it."
        ) from None


def write_spec(package: Path, spec: Any) -> None:
    """Also removes what differs from one save to the next: the order of maps, random ids and file modes."""
    (package / SPEC).write_bytes(spec.SerializeToString(deterministic=True))
    manifest = json.loads((package / MANIFEST).read_bytes())
    items = manifest["itemInfoEntries"]
    ids = {old: str(uuid.uuid5(uuid.NAMESPACE_URL, item["path"])).upper() for old, item in items.items()}
    manifest["itemInfoEntries"] = {ids[old]: item for old, item in items.items()}
    manifest["rootModelIdentifier"] = ids[manifest["rootModelIdentifier"]]
    # Formatted as coremltools does it, so that loading the package changes no byte.
    (package / MANIFEST).write_text(json.dumps(manifest, indent=4, sort_keys=True) + "\n")
    for path in (package, *package.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
