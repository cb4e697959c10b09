"""Builds that pass between clones through a remote."""

import json
import re
import shutil

import pytest
from ruamel.yaml import YAML

from tests.host import servers
from tests.host.standin import REPOSITORY
from tests.host.team import (
    PARAMS,
    assert_cache_intact,
    at,
    clone_of,
    command,
    cut_short,
    hashes,
    object_of,
    promised,
    use_remote,
)
from tests.support.needs import need
from tests.support.project import Project

pytestmark = [pytest.mark.pipeline, pytest.mark.usefixtures("in_process")]


def assert_a_clone_builds_nothing(project, tmp_path):
    clone = clone_of(project, tmp_path / "clone")
    clone.dvc("pull")
    # A stage, or an image build, would fail for want of an engine.
    no_engine = {"EDGEKILN_RUNTIME": "docker", "DOCKER_HOST": f"unix://{tmp_path}/absent"}
    assert clone.repro(env=no_engine | {"EDGEKILN_CACHE": str(tmp_path / "cache")}) == []
    assert not (tmp_path / "cache").exists()
    assert promised(clone.root) == promised(project.root)
    assert clone.run("git", "status", "--porcelain").stdout == ""


def test_a_folder_remote_serves_a_clone_and_an_application(built, tmp_path):
    use_remote(built, tmp_path / "remote")
    built.commit()
    built.dvc("push", "--run-cache")
    assert_a_clone_builds_nothing(built, tmp_path)

    (tmp_path / "app").mkdir()
    path = "artifacts/int8/model.onnx"
    assert not shutil.which("edgekiln", path="/usr/bin:/bin")
    at(tmp_path / "app").dvc("get", (tmp_path / "clone").as_uri(), path, env={"PATH": "/usr/bin:/bin"})
    assert hashes(tmp_path / "app") == {"model.onnx": promised(built.root)[path]}


def test_s3_serves_a_clone_after_a_push_that_was_cut_off(built, tmp_path, monkeypatch):
    variables = {"ACCESS_KEY_ID": servers.S3_KEY, "SECRET_ACCESS_KEY": servers.S3_SECRET, "MAX_ATTEMPTS": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)

    def use(address):
        (built.root / ".dvc/config").write_text(
            f"[core]\nremote = team\n['remote \"team\"']\nurl = s3://{servers.BUCKET}/dvc\nendpointurl = {address}\n"
        )

    with servers.s3(tmp_path / "s3") as address:
        with servers.failing_link(address, after_bytes=60_000) as failing:
            use(failing)
            cut_off = built.edgekiln("build", "--push", check=False)
        assert cut_off.returncode == 1
        assert "safe in the local cache" in cut_off.stdout and "Traceback" not in cut_off.stdout
        assert_cache_intact(built.root / ".dvc/cache")
        # This server keeps an empty object if the cut falls just after a request's headers, which is a matter of luck.
        key = f"dvc/{object_of(built, 'artifacts/int8/model.onnx')}"
        servers.s3_client(address).put_object(Bucket=servers.BUCKET, Key=key, Body=b"")

        use(address)
        built.commit()
        assert re.search(r"^problem +remote .* damaged", built.edgekiln("doctor", check=False).stdout, re.MULTILINE)
        refused = built.edgekiln("doctor", check=False, env={"AWS_SECRET_ACCESS_KEY": "wrong"})
        assert re.search(r"^problem +remote .* could not be used", refused.stdout, re.MULTILINE)
        assert "sent again" in built.edgekiln("build", "--push").stdout
        assert_a_clone_builds_nothing(built, tmp_path)


def test_a_build_of_one_target_pushes_that_target_alone(built, tmp_path):
    use_remote(built, tmp_path / "remote")
    command(built.root, "build", "--push", "body")
    paths = "data/net.onnx", "artifacts/body/model.onnx", "artifacts/int8/model.onnx"
    assert [(tmp_path / "remote" / object_of(built, path)).exists() for path in paths] == [True, True, False]


def test_what_the_run_cache_names_and_the_remote_has_lost_is_built_again(built, tmp_path):
    use_remote(built, tmp_path / "remote")
    built.commit()
    command(built.root, "build", "--push")
    (tmp_path / "remote" / object_of(built, "artifacts/body/model.onnx")).unlink()
    clone = clone_of(built, tmp_path / "clone")
    assert "`edgekiln build --pull`, fetches it" in command(clone.root, "build", "plan", status=1)
    assert re.findall(r"\] (\S+) built", command(clone.root, "build", "--pull", "body")) == ["cut@body"]
    assert hashes(clone.root, "artifacts/body") == hashes(built.root, "artifacts/body")


def test_a_damaged_object_is_never_taken_from_the_remote_or_sent_over_a_whole_one(built, tmp_path):
    use_remote(built, tmp_path / "remote")
    built.commit()
    assert "sent again" not in command(built.root, "build", "--push")
    body = object_of(built, "artifacts/body/model.onnx")
    cut_short(tmp_path / "remote" / body)

    careful = clone_of(built, tmp_path / "careful")
    careful.dvc("remote", "modify", "team", "verify", "true")
    assert careful.dvc("pull", check=False).returncode != 0
    assert not (careful.root / "artifacts/body/model.onnx").exists()

    clone = clone_of(built, tmp_path / "clone")
    said = command(clone.root, "build", "--pull", "--push", "body")
    assert re.findall(r"\] (\S+) built", said) == ["cut@body"]
    assert "a part of 1 of the files" in said
    assert hashes(clone.root, "artifacts/body") == hashes(built.root, "artifacts/body")
    assert_cache_intact(tmp_path / "remote")

    cut_short(built.root / ".dvc/cache" / body)
    assert "sent again" not in command(built.root, "build", "--push")
    assert_cache_intact(tmp_path / "remote")


def test_an_image_that_the_remote_has_lost_stops_the_build(built, tmp_path):
    use_remote(built, tmp_path / "remote")
    built.commit()
    built.dvc("push", "data.dvc")
    cut_short(tmp_path / "remote" / object_of(built, "data/images/0003.png"))
    clone = clone_of(built, tmp_path / "clone")
    for _ in range(2):
        assert "data.dvc failed" in command(clone.root, "build", "--pull", "plan", status=1)
        assert (clone.root / "data.dvc").read_text() == (built.root / "data.dvc").read_text()


def test_an_http_remote_serves_the_files_without_a_run_cache(built, tmp_path):
    shutil.copytree(built.root / ".dvc/cache", tmp_path / "served")
    clone = clone_of(built, tmp_path / "clone")
    with servers.http(tmp_path / "served") as address:
        use_remote(clone, address)
        said = command(clone.root, "build", "--pull", "body")
        assert "An HTTP remote has no run cache" in said and " built" not in said
        assert hashes(clone.root, "artifacts/body") == hashes(built.root, "artifacts/body")
        cut_short(tmp_path / "served" / object_of(built, "artifacts/body/model.onnx"))
        assert "artifacts/body/model.onnx is damaged in the remote" in command(clone.root, "doctor", status=1)


def test_an_imported_folder_is_fetched_from_its_own_remote(tmp_path, local_runtime):
    registry, project = at(tmp_path / "registry"), Project(tmp_path / "project")
    registry.add_images("images", 3)
    project.write_params({})
    project.link("stages", REPOSITORY / "stages")
    project.link("dvc.yaml", REPOSITORY / "dvc.yaml")
    for each in (registry, project):
        each.run("git", "init", "-q")
        (each.root / ".dvc").mkdir()
        (each.root / ".dvc/.gitignore").write_text("/tmp\n/cache\n")
        (each.root / ".dvc/config").write_text(f"[core]\nremote = r\n['remote \"r\"']\nurl = {each.root}-remote\n")
    registry.dvc("add", "-q", "images")
    registry.dvc("push", "-q")
    registry.commit()
    project.dvc("import", "-q", registry.root, "images", "-o", "data/images")
    with (project.root / "dvc.yaml").open("a") as file:
        file.write("  count:\n    cmd: ls data/images\n    deps: [data]\n")
    project.commit()
    for folder in ("images", ".dvc/cache"):
        shutil.rmtree(registry.root / folder)

    clone = clone_of(project, tmp_path / "clone")
    assert "images.dvc restored" in command(clone.root, "build", "--pull", "--push", "count")
    assert hashes(clone.root, "data") == hashes(project.root, "data")


def test_the_workflow_passes_actionlint(built):
    need(shutil.which("actionlint"), "actionlint")
    command(built.root, "init", ".", "--github")
    built.run("actionlint", ".github/workflows/edgekiln.yml", REPOSITORY / ".github/workflows/ci.yml")
    assert "nothing is overwritten" in command(built.root, "init", ".", "--github", status=1)


def test_the_workflows_steps_in_separate_clones(built, tmp_path):
    """A pull request that changes how the model is fed, and comes with nothing built."""
    use_remote(built, tmp_path / "remote")
    built.dvc("push", "data.dvc")
    built.write_params(PARAMS | {"models": {"net": PARAMS["models"]["net"] | {"samples": 8}}})
    command(built.root, "init", ".", "--github")
    built.commit()
    jobs = YAML(typ="safe").load(built.root / ".github/workflows/edgekiln.yml")["jobs"]
    files = {"GITHUB_OUTPUT": tmp_path / "output", "GITHUB_STEP_SUMMARY": tmp_path / "summary", "RUNNER_TEMP": tmp_path}

    def stages_run(job, target=""):
        clone = clone_of(built, tmp_path / f"{job}-{target}")
        env = {name: str(path) for name, path in files.items()} | {"TARGET": target}
        steps = [step for step in jobs[job]["steps"] if step.get("name") in ("Build", "List the targets", "Gate")]
        said = "".join(clone.run("bash", "-eo", "pipefail", "-c", step["run"], env=env).stdout for step in steps)
        return set(re.findall(r"\] (\S+) built", said)) - {"folders", "guard"}

    assert stages_run("models") == {"configure", "plan@net", "prepare@net", "check-float@net", "calibrate@net"}
    targets = json.loads((tmp_path / "output").read_text().removeprefix("targets="))
    assert {target: stages_run("target", target) for target in targets} == {
        "body": {"cut@body"},
        "int8": {"quantize@int8", "evaluate@int8", "benchmark@int8"},
    }
    assert stages_run("assemble") == {"report"}
    assert hashes(tmp_path / "assemble-", "artifacts/int8") == hashes(tmp_path / "target-int8", "artifacts/int8")
    assert "sqnr_db" in (tmp_path / "comment.md").read_text()
