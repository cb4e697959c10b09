"""`edgekiln build --ray` on a real head and two workers, which all the tests here share."""

import importlib.util
import json
import os
import re
import shutil
import signal
import sys

import psutil
import pytest
from ruamel.yaml import YAML

from edgekiln.cluster.protocol import PARCEL_BYTES
from stages.lib.declare.plugins import target_names
from tests.hailo.harness import add_wheel
from tests.host.cluster import ADDRESS, Cluster, can_isolate
from tests.host.cluster_jobs import Jobs, start_build
from tests.host.standin import containers_of, finish, wait_for
from tests.host.team import LOCAL, PARAMS, at, hashes, promised, unbuilt_copy_of
from tests.host.test_build import ran, untimed_lock
from tests.support.models import classifier
from tests.support.needs import need
from tests.support.project import REPOSITORY

pytestmark = [pytest.mark.pipeline, pytest.mark.docker]

SPECIAL = ("--ray-label", "role=special")
WORKERS = {
    "plain": {"options": []},
    "special": {"options": ["--labels=role=special,sdk-aaaaaaaaaaaa=true", "--num-gpus=1"]},
}
CACHE_BYTES = 30 << 20
HOLD = """
    print("holding")
    (scratch / "work/held").touch()
    while not Path("build/release").exists():
        time.sleep(0.05)
    (out / "result").write_text("whole")
"""


@pytest.fixture(scope="module")
def isolated():
    need(importlib.util.find_spec("ray"), "Ray")
    need(can_isolate(), "the right to make network namespaces, and unshare, nsenter and ip")
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(isolated):
    """Starts what is not running yet, or what an earlier test has killed."""
    if "head" not in isolated.nodes:
        isolated.start_head()
    for name in WORKERS.keys() - isolated.nodes.keys():
        isolated.start_worker(name, *WORKERS[name]["options"], env={"EDGEKILN_WORKER_CACHE": str(CACHE_BYTES)})
    return isolated


@pytest.fixture
def root(isolated, tmp_path):
    return isolated.projects / tmp_path.name


def holding(cluster, build, job, names=WORKERS):
    """The worker on which the job is held, and the job's folder there."""

    def found():
        assert build.poll() is None, build.stdout.read()
        marks = ((name, cluster.cache(name).glob(f"jobs/*/build/.scratch/make@{job}/*/work/held")) for name in names)
        return next(((name, mark.parents[5]) for name, each in marks for mark in each), None)

    return wait_for(found)


def cached(cluster, *names):
    return {path.name for name in names for path in cluster.cache(name).glob("files/*")}


def test_a_sweep_builds_its_rows_on_the_workers(cluster, root, example):
    project = unbuilt_copy_of(example, root)
    sweep = ("sweep", "int8", "mode=fp16,static", "--prefer", "sqnr_db", "--apply", "--ray", ADDRESS)
    said = finish(cluster.start(sys.executable, "-m", "edgekiln", *sweep, cwd=root, env=LOCAL))
    assert "The choice is #1, mode=fp16" in said and "sent" in said.lower()
    assert not {"quantize@int8", "evaluate@int8", "benchmark@int8"} & {*project.repro(env=LOCAL)}


def test_a_build_gives_what_a_local_one_does_and_the_next_sends_no_image_again(cluster, root, example):
    project = unbuilt_copy_of(example, root)
    said = finish(start_build(cluster, root, "--ray", ADDRESS, env={"EDGEKILN_RUNTIME": "docker"}))
    assert promised(root) == promised(example.root)
    assert untimed_lock(root) == untimed_lock(example.root)
    assert project.repro() == []
    assert re.search(r"evaluate@int8 \| agreement .*sqnr_db", said) and said.count("onnx toolchain, in docker") == 1

    def files_sent_to_one_worker(method):
        models = {"net": PARAMS["models"]["net"] | {"samples": 8}}
        project.write_params(PARAMS | {"models": models, "quantize": {"int8": {"model": "net", "method": method}}})
        said = finish(start_build(cluster, root, "quantize@int8", "--ray", ADDRESS, *SPECIAL, env=LOCAL))
        assert "quantize@int8" in ran(said)
        return int(re.search(r"Sent to workers: (\d+) files of data/", said)[1])

    project.add_images("data/images", 20, seed=1)
    assert files_sent_to_one_worker("minmax") == 8
    assert len(cached(cluster, *WORKERS) & set(hashes(root, "data/images").values())) == 8
    assert files_sent_to_one_worker("entropy") == 0


def test_a_job_sees_only_its_inputs_and_large_files_pass_both_ways(cluster, root):
    jobs = Jobs(root)
    jobs.write(".dvc/config.local", "# secret\n")
    jobs.write("data/other", "undeclared")
    (root / "data/large").write_bytes(large := os.urandom(2 * PARCEL_BYTES + 5))
    copy = """
        (out / "a folder/empty").mkdir(parents=True)
        (out / "a folder/é").write_bytes(Path("data/large").read_bytes()[::-1])
        (out / "run").touch(0o755)
        (out / "seen").write_text(json.dumps([str(path) for path in Path().rglob("*")]))
    """
    jobs.add("copy", copy, reads=["data/large"])
    finish(jobs.start_on(cluster, *SPECIAL))
    assert (root / "artifacts/copy/a folder/é").read_bytes() == large[::-1]
    seen = json.loads(jobs.output("seen", "copy"))
    assert "data/large" in seen and not [path for path in seen if path.startswith((".dvc", "data/other"))]
    assert sum(path.stat().st_size for path in cluster.cache("special").glob("files/*")) <= CACHE_BYTES
    assert list(cluster.cache("special").glob("jobs/*")) == []


def test_needs_choose_the_node_and_what_is_missing_is_named(cluster, root):
    jobs = Jobs(root)
    where = "(out / 'result').write_text(os.getcwd() + ' ' + os.environ.get('CUDA_VISIBLE_DEVICES', ''))"
    jobs.add("gpu", where, needs={"gpu": True}, gpu=True)
    for name, digit in {"unlabelled": "b", "labelled": "a"}.items():
        jobs.add(name, needs={"sdk": True}, sdk={"wheel": "vendor/sdk.whl", "sha256": digit * 64})
    jobs.write("vendor/sdk.whl", "licensed")
    jobs.add("mistake", "print('error: no such node'); (scratch / 'logs/tool.log').write_text('why'); sys.exit(3)")
    jobs.add("after", reads=["artifacts/mistake"])
    said = finish(jobs.start_on(cluster), 1)

    assert re.fullmatch(rf"{cluster.cache('special')}/jobs/\w+ 0", jobs.output(name="gpu"))
    assert said.startswith("warning: make@unlabelled will fail, unless up to date.")
    assert re.search(r"make@unlabelled \| error: .*No node has the label sdk-b{12}=true.*sdk\.whl", said)
    assert re.search(r"make@labelled \| error: the worker has this SDK's label, but not its wheel", said)
    assert "make@labelled | It ran on the worker special." in said
    assert said.count("make@mistake | error: no such node") == 1 and "make@after skipped" in said
    assert (root / "build/logs/make@mistake/tool.log").read_text() == "why"
    assert "Traceback" not in said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_driver_stops_the_remote_container(cluster, root, number):
    jobs = Jobs(root, "docker")
    jobs.add(name := number.name.lower(), HOLD)
    build = jobs.start_on(cluster)
    _, folder = holding(cluster, build, name)
    assert containers_of(folder)
    psutil.Process(build.pid).children()[0].send_signal(number)
    said, _ = build.communicate(timeout=120)
    if number == signal.SIGINT:
        assert build.returncode == 130 and "Interrupted." in said and "Traceback" not in said
        assert not containers_of(folder) and not folder.exists()
    wait_for(lambda: not containers_of(folder), 60)
    assert not (root / "artifacts" / name).exists()


def test_another_edgekiln_on_the_driver_is_named(cluster, root):
    jobs = Jobs(root)
    jobs.add("a")
    shutil.copytree(REPOSITORY / "src", root / "other")
    with (root / "other/edgekiln/errors.py").open("a") as file:
        file.write("# another version\n")
    said = finish(jobs.start_on(cluster, *SPECIAL, PYTHONPATH=str(root / "other")), 1)
    found = re.search(r"the worker special has (edgekiln .*), and the driver has (edgekiln .*?\))", said)
    assert found[1] != found[2]


def test_a_wrong_token_gets_one_message(cluster, root):
    jobs = Jobs(root)
    jobs.add("a")
    jobs.write("token", "0" * 64)
    said = finish(jobs.start_on(cluster, RAY_AUTH_TOKEN_PATH=str(root / "token")), 1)
    assert re.fullmatch(r"error: the Ray cluster at \S+ needs its token.*\n", said)


@pytest.mark.parametrize(
    ("address", "message"),
    [("127.0.0.1:1", "no Ray cluster answers at 127.0.0.1:1"), ("ray://127.0.0.1:1", "--ray takes the head's")],
)
def test_an_unreachable_cluster_gets_one_message(isolated, root, address, message):
    jobs = Jobs(root)
    jobs.add("a")
    said = finish(jobs.start_on(isolated, address=address), 1)
    assert said.startswith(f"error: {message}") and said.count("\n") == 1
    assert not (root / "dvc.lock").exists()


@pytest.mark.slow
def test_a_job_can_wait_for_a_node_and_fails_once_its_last_one_has_gone(cluster, root):
    jobs = Jobs(root)
    jobs.add("a", needs={"quiet": True})
    build = jobs.start_on(cluster, "--ray-label", "role=late", "--ray-wait")
    next(line for line in build.stdout if "Waiting for a node. No node has the label role=late." in line)
    cluster.start_worker("late", "--labels=role=late", cpus=2)
    finish(build)

    jobs.add("b", HOLD)
    build = jobs.start_on(cluster, "--ray-label", "role=late")
    holding(cluster, build, "b", ["late"])
    cluster.kill("late")
    assert "No node has the label role=late." in finish(build, 1)


def test_a_job_that_the_memory_monitor_keeps_killing_fails(cluster, root):
    jobs = Jobs(root)
    jobs.add("a", HOLD)
    always_full = {"RAY_memory_usage_threshold": "0.0001", "RAY_min_memory_free_bytes": "-1"}
    cluster.start_worker("full", "--labels=role=full", env=always_full)
    try:
        said = finish(jobs.start_on(cluster, "--ray-label", "role=full"), 1)
    finally:
        cluster.kill("full")
    assert "Ray gave up on it (OutOfMemoryError)" in said


def test_a_killed_workers_job_runs_again_on_the_other(cluster, root):
    jobs = Jobs(root, "docker")
    jobs.add("a", HOLD)
    build = jobs.start_on(cluster)
    first, lost = holding(cluster, build, "a")
    cluster.kill(first)
    _, folder = holding(cluster, build, "a", WORKERS.keys() - {first})
    (folder / "build/release").touch()
    assert "make@a | Its worker was lost, so it is running again." in finish(build)
    assert jobs.output() == "whole"
    assert not containers_of(lost)


@pytest.mark.slow
def test_every_target_declares_all_that_it_reads(cluster, root, tmp_path):
    """In a packed project, with a function of the user's own, and an SDK that only one worker has."""
    home = at(tmp_path)
    home.add_model("net.onnx", classifier())
    home.add_images("photos", 20)
    home.edgekiln("init", root, "--model", "net.onnx", "--images", "photos")
    project = at(root)
    sdk = add_wheel(root)
    project.edgekiln("toolchain", "lock", sdk["wheel"])
    params = YAML(typ="safe").load(root / "params.yaml")
    [(name, model)] = params["models"].items()
    (root / "data/helper.py").write_text("SIGN = 1\n")
    (root / "data/own.py").write_text("from helper import SIGN\ndef scores(o): return SIGN * o['logits']\n")
    model["task"] = {"type": "classification", "function": "data/own.py:scores"}
    targets = {section: {section: {"model": name}} for section in target_names()}
    targets["hailo"]["hailo"] |= {"arch": "hailo8", "sdk": sdk, "optimization_level": 0}
    project.write_params({"models": params["models"], **targets})
    project.edgekiln("toolchain", "build")
    shutil.move(root / "vendor", tmp_path / "vendor")
    label = f"--labels=sdk-{sdk['sha256'][:12]}=true"
    cluster.start_worker("licensed", label, env={"EDGEKILN_VENDOR": str(tmp_path / "vendor")})
    try:
        said = finish(start_build(cluster, root, "--ray", ADDRESS, env={"EDGEKILN_RUNTIME": "docker"}))
    finally:
        cluster.kill("licensed")
    assert {"hailo-compile@hailo", "report"} <= ran(said)
    assert sdk["sha256"] not in cached(cluster, "licensed", *WORKERS)
    project.dvc("status", "--quiet")
