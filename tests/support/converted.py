"""Builds targets that convert in a toolchain of their own, without DVC or a container."""

from stages.lib.declare.notices import speed_notices
from stages.lib.step.job import Job
from tests.coreml.building import run_stage
from tests.coreml.toolchains import call
from tests.quantize.networks import Net
from tests.support.models import classifier

# The three that use the default INT8 recipe, each with the stage that scores it.
SECTIONS = {"quantize": "evaluate", "litert": "evaluate-litert", "openvino": "evaluate-openvino"}


def build(project, section, *names, stages=("{}", "evaluate-{}"), upstream=True):
    """These targets of the section, or all, from params.yaml on. `upstream` also plans, prepares and calibrates."""
    project.run_stages()
    targets = project.read_json("build/config/report.json")["settings"]["targets"]
    names = names or [name for name in targets if (project.root / f"build/config/{section}/{name}.json").exists()]
    for model in dict.fromkeys(targets[name]["model"] for name in names if upstream):
        project.run_stages(*(f"{stage}@{model}" for stage in ("plan", "prepare", "calibrate")))
    for name in names:
        for stage in stages:
            run_stage(project, f"{stage.format(section)}@{name}")


def tiny_project(project, section, targets, model=None, gates=None, **settings):
    """One model, `m`, with twenty pictures. By default it is a small classifier."""
    entry = {
        "onnx": project.add_model("data/m.onnx", model or classifier(classes=20)),
        "images": project.add_images("data/images", 20),
    }
    entry = {key: value for key, value in (entry | settings).items() if value is not None}
    targets = {name: {"model": "m"} | target for name, target in targets.items()}
    project.write_params({"models": {"m": entry}, section: targets, "gates": gates or {}})
    return project


def artifacts(project):
    folder = project.root / "artifacts"
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def check_slowest_operators(project, section, convolution):
    """The benchmark stage is told that the artifact is slower than float. Nearly all of its work is two Convs."""
    net = Net([1, 3, 48, 48])
    model = net.model(net.classify(net.conv(net.Relu(net.conv("x", 3, 32, 3)), 32, 64, 5), 64))
    build(tiny_project(project, section, {"a": {}}, model), section, stages=["{}"])

    def slowed(step, job_file, scratch):
        job = Job.load(job_file, scratch)
        call("tests.support.slowed:run", step["module"], job, toolchain=section, cwd=project.root)

    project.run_stage(f"benchmark-{section}@a", slowed)
    speed = project.read_json("metrics/a.speed.json")
    shares = dict(each.split() for each in speed["slowest_ops"].split(", "))
    assert len(shares) == 3 and 0 < sum(int(share[:-1]) for share in shares.values()) <= 101
    assert convolution in shares
    (notice,) = speed_notices("a", speed)
    assert f"slower than float in {speed['timed_in']} on" in notice.message and speed["slowest_ops"] in notice.message


def check_verify(project, section, file):
    """Through DVC and the local runtime: a sound build is identical, and a changed byte is found."""
    tiny_project(project, section, {"a": {}}).init_dvc()
    local = {"env": {"EDGEKILN_RUNTIME": "local"}}
    project.edgekiln("build", f"{section}@a", **local)
    assert project.edgekiln("verify", **local).stdout.endswith("a: identical\n")
    path = project.root / "artifacts/a" / file
    content = bytearray(path.read_bytes())
    content[1000] ^= 1
    path.unlink()
    path.write_bytes(content)
    said = project.edgekiln("verify", check=False, **local)
    assert said.returncode == 1 and f"artifacts/a/{file}\n" in said.stdout and "from byte 1,000" in said.stdout
