"""What earlier releases stored: today's host refuses to run it, loses none of it, and upgrades it whole."""

import json
import re
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from edgekiln.files import write_files
from edgekiln.project.pipeline import read_pipeline
from edgekiln.project.workflow import WORKFLOW
from tests.coreml import building as coreml
from tests.hailo.conftest import sdk  # noqa: F401 (a fixture)
from tests.hailo.harness import add_wheel
from tests.host.released.stored import (
    EDIT,
    EDITED_FILE,
    EDITED_LOCK,
    FIRST,
    OWN_STAGE,
    RELEASES,
    released_files,
    restore,
)
from tests.host.standin import REPOSITORY
from tests.host.team import command, edit, hashes

pytestmark = [pytest.mark.pipeline, pytest.mark.usefixtures("local_runtime", "in_process")]

STORED = ("artifacts", "metrics", "plots", "report")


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


def stored(project):
    """Every file but git's and DVC's own."""
    return {path: digest for path, digest in hashes(project.root).items() if not path.startswith((".git/", ".dvc/"))}


def assert_one_refusal(said, version):
    [message] = re.findall(r"^error: .*", said, re.MULTILINE)
    assert "Run `edgekiln upgrade`" in message and f"as it was, install edgekiln {version}." in message
    assert ("INT8 recipe of that version can save a corrupt model" in message) == (version == "0.2.0")
    assert "Traceback" not in said


@pytest.mark.parametrize("version", RELEASES)
def test_a_command_gives_one_message_and_changes_nothing(version, tmp_path):
    project = restore(version, tmp_path / "project")
    edit(project.root / "params.yaml", "method: minmax", "method: entropy")
    before, model = stored(project), "data/models/net.onnx"
    for arguments in (
        "build",
        "check",
        "verify",
        "prune",
        "run quantize int8",
        f"inspect {model}",
        f"add --model {model}",
    ):
        said = command(project.root, *arguments.split(), status=1)
        assert_one_refusal(said, version)
        assert said.count("\n") == 1
    assert stored(project) == before


@pytest.mark.parametrize(
    ("version", "arguments", "started"),
    [
        ("0.1.0", ["--force"], "configure"),
        # In these `configure` is up to date, so DVC begins by deleting an artifact, or the scores that only git has.
        ("0.2.0", [], "quantize@int8"),
        ("0.2.0", ["--force", "--single-item", "evaluate@int8"], "evaluate@int8"),
    ],
)
def test_what_dvc_repro_deletes_before_the_message_is_put_back(version, arguments, started, tmp_path):
    project = restore(version, tmp_path / "project")
    if not arguments:
        edit(project.root / "dvc.lock", "cmd: edgekiln run quantize\n", "cmd: edgekiln run quantize int8\n")
    scores = locked_stages(project)["evaluate@int8"]["outs"]
    md5 = next(out["md5"] for out in scores if out["path"] == "metrics/int8.json")
    (project.root / ".dvc/cache/files/md5" / md5[:2] / md5[2:]).unlink(missing_ok=True)
    before = stored(project)
    done = project.dvc("repro", *arguments, check=False)
    assert done.returncode and re.findall(r"Running stage '(.+)'", done.stdout) == [started]
    assert_one_refusal(done.stdout, version)
    assert stored(project) == before


def test_a_newer_pipeline_asks_for_its_own_edgekiln(local):
    local.write("stages/__init__.py", "PROTOCOL = 99\n")
    assert "is newer than this edgekiln" in command(local.root, "run", "configure", status=1)


def upgrade(project):
    """Gives what it printed, once it is shown that all of the user's own is still there."""
    kept = [*STORED, "data", "build"]
    files = {path: (project.root / path).read_bytes() for path in ("params.yaml", "dvc.lock", "data.dvc")}
    before, said = hashes(project.root, *kept), command(project.root, "upgrade")
    assert hashes(project.root, *kept) == before
    assert {path: (project.root / path).read_bytes() for path in files} == files
    assert OWN_STAGE in (project.root / "dvc.yaml").read_text()
    workflow = (project.root / WORKFLOW).read_text()
    assert all(part in workflow for part in ("self-hosted", "fetch-depth: 0", "--against", "report/shared.html"))
    assert command(project.root, "upgrade").endswith("The pipeline is up to date.\n")
    return said


@pytest.mark.usefixtures("sdk")
def test_a_project_of_the_first_release_upgrades_whole(tmp_path):
    """The stages run in this process, as its Hailo target needs, so the code is first shown to be the repository's."""
    project = restore(FIRST, tmp_path / "project")
    before, stages, lock = interface(project), locked_stages(project), (project.root / EDITED_LOCK).read_bytes()
    assert set(upgrade(project).splitlines()[-1].split()) == {*stages, "folders", "guard", "check-float@net"}

    upgraded, shipped = read_pipeline(project.root), read_pipeline(REPOSITORY)
    [moved] = {path for path in upgraded | shipped if upgraded.get(path) != shipped.get(path) and "stages" in path}
    assert moved != EDITED_FILE and EDIT.replace("stages.core", "stages.lib.step").encode() in upgraded[moved]
    assert upgraded[EDITED_LOCK] == lock

    project.run_stages()
    for label, entry in stages.items():
        if label != "configure":
            (coreml.run_stage if "coreml" in label else type(project).run_stage)(project, label)
            outputs = project.read_json(f"build/config/{label.replace('@', '/')}.json")["outputs"]
            for output in entry["outs"]:
                assert any(Path(path).is_relative_to(output["path"]) for path in outputs)
    assert before - interface(project) == set()


def test_a_project_of_the_second_release_upgrades_whole_and_is_compared_with_its_old_scores(tmp_path):
    project = restore("0.2.0", tmp_path / "project")
    before, stages, scores = interface(project), locked_stages(project), project.metrics("int8")
    upgrade(project)
    assert not (project.root / "stages").exists()
    command(project.root, "build")
    assert before - interface(project) == set()
    assert locked_stages(project).keys() >= stages.keys() and not (project.root / "set-aside").exists()
    assert (project.root / "app.onnx").read_bytes() == (project.root / "artifacts/int8/model.onnx").read_bytes()
    review = json.loads(command(project.root, "check", "int8", "--json", "--against", "HEAD"))
    assert review["base"]["int8"]["metrics"].items() >= scores.items() and review["base"]["int8"]["same_images"]


def test_a_target_and_a_task_that_follow_the_released_docs_work_after_upgrade(tmp_path):
    project = restore("0.2.0", tmp_path / "project")
    command(project.root, "eject")
    [page] = released_files("0.2.0", "docs/architecture.md").values()
    own = {path.decode(): text for path, text in re.findall(rb"```python\n# (stages/\S+)\n(.*?)```", page, re.DOTALL)}
    assert b"    run(main)\n" in own["stages/targets/zipped/build.py"]
    write_files(project.root, own | {f"{path.rpartition('/')[0]}/__init__.py": b"" for path in own})
    (project.root / "dvc.yaml").write_text(project.run(sys.executable, "-m", "stages.tools.schema.dvc_yaml").stdout)
    edit(project.root / "dvc.yaml", "\n  report:", f"{OWN_STAGE}\n  report:")
    params = YAML().load(project.root / "params.yaml")
    model = {key: params["models"]["net"][key] for key in ("onnx", "images")} | {"task": {"type": "signs"}}
    project.write_params(params | {"models": params["models"] | {"toy": model}, "zipped": {"z": {"model": "toy"}}})

    assert "zipped@z" in upgrade(project).split()
    generated = project.run(sys.executable, "-m", "stages.tools.schema.dvc_yaml").stdout
    stages = YAML(typ="safe").load(project.root / "dvc.yaml")["stages"]
    assert stages.pop("pack") and stages == YAML(typ="safe").load(generated)["stages"]
    command(project.root, "build", "z")
    assert project.metrics("z")["same_signs"] == 100
    command(project.root, "check", "z")


@pytest.mark.slow
def test_every_target_of_the_first_release_upgrades_under_real_dvc(tmp_path):
    project = restore(FIRST, tmp_path / "project")
    before = interface(project)
    command(project.root, "upgrade")
    params = YAML().load(project.root / "params.yaml")
    params["hailo"]["h8"]["sdk"] = add_wheel(project.root)
    project.write_params(params)
    project.repro()
    assert before - interface(project) == set()
    command(project.root, "check")
