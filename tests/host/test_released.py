"""A project that edgekiln 0.1 built keeps working under today's host, and after `upgrade`."""

import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from edgekiln.project.pipeline import read_pipeline
from edgekiln.toolchain.spec import Toolchain
from tests.coreml import building as coreml
from tests.hailo.conftest import sdk  # noqa: F401 (a fixture)
from tests.hailo.harness import add_wheel
from tests.host.released.stored import EDIT, EDITED_FILE, EDITED_LOCK, restore
from tests.host.standin import REPOSITORY
from tests.host.team import command, hashes

pytestmark = pytest.mark.pipeline

STORED = ("artifacts", "metrics", "plots", "report")


@pytest.fixture
def released(tmp_path, local_runtime):
    return restore(tmp_path / "released")


def keys_of(value, prefix=""):
    """Every key in a JSON document, as a dotted path. Pinned packages and hashed files are data, not keys."""
    if not isinstance(value, dict) or prefix.endswith((".packages", ".files")):
        return set()
    return {path for key, item in value.items() for path in (f"{prefix}.{key}", *keys_of(item, f"{prefix}.{key}"))}


def interface(project):
    """What a user's scripts can rely on: each stored path, and the keys of each metrics and provenance file."""
    files = [*project.root.glob("metrics/*.json"), *project.root.glob("artifacts/*/provenance.json")]
    keys = {key for file in files for key in keys_of(json.loads(file.read_text()), str(file.relative_to(project.root)))}
    return keys | set(hashes(project.root, *STORED))


def locked_stages(project):
    return YAML(typ="safe").load(project.root / "dvc.lock")["stages"]


def test_todays_host_runs_and_verifies_it_without_rebuilding(released):
    before = hashes(released.root, *STORED)
    said = command(released.root, "build")
    assert said.startswith(f"Stages: {len(locked_stages(released)) + 1} up to date")
    assert "warning: this project's pipeline is from edgekiln 0.2 or earlier" in said
    assert "Run `edgekiln upgrade`" in command(released.root, "check", status=1)
    command(released.root, "run", "evaluate", "int8")
    assert command(released.root, "verify", "body", "int8").endswith("body: identical\nint8: identical\n")
    assert "\nHailo\n" in command(released.root, "inspect", "data/models/net.onnx")
    assert "Developer Zone" in command(released.root, "run", "hailo-compile", "h8", status=1)
    assert Toolchain.named(released.root, "hailo10").is_licensed
    assert hashes(released.root, *STORED) == before


@pytest.mark.usefixtures("sdk")
def test_after_upgrade_every_path_key_and_metric_is_still_there(released):
    """The stages run in this process, which is quick, so the code is first shown to be the repository's."""
    before, stages = interface(released), locked_stages(released)
    lock, params = ((released.root / path).read_bytes() for path in (EDITED_LOCK, "params.yaml"))
    said = command(released.root, "upgrade")
    assert set(said.splitlines()[-1].split()) == {*stages, "folders", "guard", "check-float@net"}

    upgraded, shipped = read_pipeline(released.root), read_pipeline(REPOSITORY)
    [moved] = {path for path in upgraded | shipped if upgraded.get(path) != shipped.get(path) and "stages" in path}
    assert moved != EDITED_FILE and EDIT.replace("stages.core", "stages.lib.step").encode() in upgraded[moved]
    assert (upgraded[EDITED_LOCK], (released.root / "params.yaml").read_bytes()) == (lock, params)

    released.run_stages()
    for label, entry in stages.items():
        if label != "configure":
            (coreml.run_stage if "coreml" in label else type(released).run_stage)(released, label)
            outputs = released.read_json(f"build/config/{label.replace('@', '/')}.json")["outputs"]
            for output in entry["outs"]:
                assert any(Path(path).is_relative_to(output["path"]) for path in outputs)
    assert before - interface(released) == set()


@pytest.mark.slow
def test_every_target_verifies_and_then_upgrades_under_real_dvc(released):
    said = command(released.root, "verify")
    assert "Skipped h8" in said and said.endswith("body: identical\nint8: identical\nios: identical\n")
    before = interface(released)
    command(released.root, "upgrade")
    params = YAML().load(released.root / "params.yaml")
    params["hailo"]["h8"]["sdk"] = add_wheel(released.root)
    released.write_params(params)
    released.repro()
    assert before - interface(released) == set()
    command(released.root, "check")
