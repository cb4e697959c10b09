import json
import re

import pytest
from ruamel.yaml import YAML

from tests.host.team import PARAMS, command, edit, plant, promised, unbuilt_copy_of

pytestmark = pytest.mark.pipeline


def untimed_lock(root):
    """dvc.lock's entries in their order, without the hashes of what holds a timing."""
    entries = YAML(typ="safe").load(root / "dvc.lock")["stages"]
    for entry in entries.values():
        for file in (*entry.get("deps", ()), *entry["outs"]):
            if re.fullmatch(r"metrics|report.*|.*\.speed\.json", file["path"]):
                del file["md5"], file["size"]
    return list(entries.items())


def ran(said):
    return set(re.findall(r"^\[\d+/\d+\] (\S+) built", said, re.MULTILINE))


def test_the_files_and_the_lock_are_those_of_dvc_repro(example, tmp_path, local_runtime):
    project = unbuilt_copy_of(example, tmp_path / "elsewhere")
    command(project.root, "build", "-j", "3")
    assert promised(project.root) == promised(example.root)
    assert untimed_lock(project.root) == untimed_lock(example.root)
    project.dvc("status", "--quiet")
    assert re.match(r"Stages: \d+ up to date, in .*\ntarget ", command(project.root, "build"))


def test_stages_overlap_but_never_a_benchmark_and_a_failure_stops_only_its_target(built, tmp_path):
    plant(
        built,
        f"""
        # The two that succeed wait a minute for each other, since either may be quick.
        (arrived := Path({str(tmp_path / "arrived")!r}, job.stage)).mkdir(parents=True, exist_ok=True)
        (arrived / str(os.getpid())).touch()
        for _ in range(3000 * (job.stage == "quantize")):
            time.sleep(0.02 * (len(os.listdir(arrived)) < 2))
        with open({str(tmp_path / "spans")!r}, "a") as spans:
            print(job.stage, STARTED, time.monotonic(), file=spans)
        """,
    )
    edit(built.root / "stages/step.py", "    job = Job.load(", "    STARTED = time.monotonic()\n    job = Job.load(")
    recipes = {"int8": {"model": "net"}, "broken": {"model": "net", "keep_float": ["absent"]}}
    built.write_params(PARAMS | {"quantize": recipes | {"half": {"model": "net", "mode": "fp16"}}})
    said = command(built.root, "build", "-j", "4", status=1)

    assert re.search(r"quantize@broken \| error: .*absent", said)
    assert "evaluate@broken skipped" in said and "report skipped" in said
    assert {"evaluate@int8", "benchmark@int8", "evaluate@half", "benchmark@half", "cut@body"} <= ran(said)
    assert "evaluate@half" in dict(untimed_lock(built.root))

    spans = [line.split() for line in (tmp_path / "spans").read_text().splitlines()]
    overlapping = {
        one[0]
        for one in spans
        for other in spans
        if one is not other and float(one[1]) < float(other[2]) and float(other[1]) < float(one[2])
    }
    assert "quantize" in overlapping
    assert "benchmark" not in overlapping


def test_a_stage_loads_early_but_runs_only_in_its_turn_and_only_if_it_must(built, tmp_path):
    def note(event):
        return f"print(module, {event!r}, file=open({str(tmp_path / 'events')!r}, 'a'), flush=True)"

    def events():
        return (tmp_path / "events").read_text().splitlines()

    step, loading = built.root / "stages/step.py", "stages.prepare loads"
    edit(step, "    while held.exists():", f"    {note('loads')}\n    while held.exists():")
    # `plan` ends only once `prepare` has loaded, however slow the machine is.
    waiting = f"job.stage == 'plan' and {loading!r} not in Path({str(tmp_path / 'events')!r}).read_text()"
    plant(built, f"for _ in range(3000):\n    time.sleep(0.02 * ({waiting}))\n{note('ends')}")
    command(built.root, "build", "-j", "2", "prepare")
    order = [event for event in events() if "prepare" in event or event == "stages.plan ends"]
    assert order == [loading, "stages.plan ends", "stages.prepare ends"]

    (tmp_path / "events").unlink()
    built.add_images("data/more", 1)
    built.dvc("commit", "--force", "data.dvc")
    assert ran(command(built.root, "build", "-j", "2", "prepare")) == {"plan@net"}
    assert loading in events() and "stages.prepare ends" not in events()
    assert not (built.root / "build/.scratch/prepare@net").exists()


def test_a_stage_loads_while_another_computes_its_memo(built, tmp_path):
    loaded, runs = tmp_path / "loaded", tmp_path / "runs"
    loaded.mkdir()
    built.write_params(PARAMS | {"quantize": PARAMS["quantize"] | {"half": {"model": "net", "mode": "fp16"}}})
    # The float model runs only once both stages have loaded, or after a minute, and notes how many have.
    edit(
        built.root / "stages/lib/scoring/baseline.py",
        "    def _float_model(self) -> Session:\n",
        f"""    import os
    Path({str(loaded)!r}, str(os.getpid())).touch()

    def _float_model(self) -> Session:
        import os, time
        for _ in range(3000):
            time.sleep(0.02 * (len(os.listdir({str(loaded)!r})) < 2))
        print(os.getpid(), len(os.listdir({str(loaded)!r})), file=open({str(runs)!r}, "a"))
""",
    )
    command(built.root, "build", "quantize")
    assert ran(command(built.root, "build", "-j", "2", "evaluate")) == {"evaluate@int8", "evaluate@half"}
    [only] = set(runs.read_text().splitlines())
    assert only.endswith(" 2")


@pytest.mark.usefixtures("in_process")
def test_names_choose_the_stages(built):
    assert json.loads(command(built.root, "build", "--list")) == ["body", "int8"]
    assert "Did you mean 'int8'?" in command(built.root, "build", "int9", status=1)
    for name, count in {"calibrate": 8, "body": 7, "int8": 11, "quantize@int8": 9, "net": 12}.items():
        assert f"Stages: {count} up to date" in command(built.root, "build", name)


@pytest.mark.usefixtures("in_process")
def test_a_stage_of_the_users_own_runs_too(built):
    with (built.root / "dvc.yaml").open("a") as file:
        file.write("  pack:\n    cmd: cp artifacts/int8/model.onnx app.onnx\n")
        file.write("    deps: [artifacts/int8]\n    outs: [app.onnx]\n")
    assert ran(command(built.root, "build")) == {"pack"}
    assert (built.root / "app.onnx").read_bytes() == (built.root / "artifacts/int8/model.onnx").read_bytes()


@pytest.mark.parametrize("option", ["--pull", "--push"])
@pytest.mark.usefixtures("in_process")
def test_with_no_remote_nothing_is_started(built, option):
    said = command(built.root, "build", option, status=1)
    assert said.startswith("error: ") and "dvc remote add" in said


@pytest.mark.usefixtures("in_process")
def test_only_a_missing_models_section_is_an_error_and_it_is_not_left_to_dvc(built):
    built.write_params(json.dumps(built.params))
    assert "hailo" not in (built.root / "params.yaml").read_text()
    command(built.root, "build", "quantize")
    built.write_params("quantize: {}\n")
    assert "models: {}" in command(built.root, "build", status=1)
