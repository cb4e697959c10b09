import os
import re
import shutil

import onnx_ir as ir
import pytest

from edgekiln.toolchain import local
from edgekiln.toolchain.engine import Engine
from edgekiln.toolchain.image import ensure_image
from edgekiln.toolchain.spec import Toolchain
from stages.tools.verify.__main__ import model_differences
from tests.host.stranger import stranger
from tests.host.team import command, hashes, plant, promised, unbuilt_copy_of
from tests.support.models import parse
from tests.support.needs import need


@pytest.mark.pipeline
@pytest.mark.usefixtures("in_process")
def test_a_sound_project_is_identical_and_untouched(built):
    with (built.root / "dvc.yaml").open("a") as file:
        file.write("  export:\n    cmd: python export.py\n    outs: [data/net.onnx]\n")
    before = hashes(built.root)
    said = command(built.root, "verify")
    assert "quantize@int8 built" in said and "restored" not in said
    assert said.endswith("body: identical\nint8: identical\n")
    assert hashes(built.root) == before

    assert "Did you mean 'int8'?" in command(built.root, "verify", "int9", status=1)
    shutil.rmtree(built.root / "artifacts/int8")
    assert "has no artifacts/int8. Run `dvc pull`" in command(built.root, "verify", status=1)


@pytest.mark.pipeline
def test_a_nondeterministic_step_is_caught_and_located(built):
    plant(
        built,
        """
        if job.stage == "prepare":
            import numpy, onnx
            [file] = job.out_folder(job.graph_folder).glob("*.onnx")
            model = onnx.load(file)
            [bias] = [tensor for tensor in model.graph.initializer if tensor.name == "b2"]
            values = onnx.numpy_helper.to_array(bias).copy()
            values[3] += 1 + numpy.random.random()
            bias.CopyFrom(onnx.numpy_helper.from_array(values, "b2"))
            onnx.save(model, file)
        """,
    )
    command(built.root, "build", "body")
    said = command(built.root, "verify", "body", status=1)
    assert "body: DIFFERENT\n  artifacts/body/model.onnx\n" in said
    assert "tensor 'b2', read by node 'conv2': 1 of 16 values differ, first [3]" in said
    assert re.search(r"provenance.json\n +files.model.onnx: ", said)
    assert "An earlier stage differs already:\n    build/models/net/graph/" in said


@pytest.mark.parametrize(
    "changed, expected",
    [
        ("[a] t = Elu <alpha = 2.0> (x) [b] y = Relu(t)", ["node 'a' (Elu), attribute alpha: 1.0 in the project, 2.0"]),
        ("[a] t = Elu <alpha = 1.0> (x) [b] y = Abs(t)", ["node 'b' (Relu), operator: "]),
        ("[a] t = Elu <alpha = 1.0> (x) [c] y = Relu(t)", ["node 'b' (Relu) is only in the project", "node 'c'"]),
        ("[a] t = Elu <alpha = 1.0> (x) [b] y = Relu(t)", []),
    ],
)
def test_a_difference_is_traced_to_its_node(changed, expected):
    bodies = ("[a] t = Elu <alpha = 1.0> (x) [b] y = Relu(t)", changed)
    models = (ir.from_proto(parse(f"g (float[2] x) => (float[2] y) {{ {body} }}")) for body in bodies)
    for found, start in zip(model_differences(*models), expected, strict=True):
        assert found.startswith(start)


@pytest.mark.docker
def test_the_same_bytes_in_docker_on_one_core_for_another_user_in_another_folder(example, tmp_path):
    """`example` was built by the local runtime, on every core, by whoever runs the tests."""
    ensure_image(Engine("docker"), Toolchain.named(example.root, "onnx"))
    cores = os.sched_getaffinity(0)
    with stranger(unbuilt_copy_of(example, tmp_path / "copy").root) as (root, uid, run):
        os.sched_setaffinity(0, {max(cores)})
        try:
            run("edgekiln", "build", "body", "evaluate@int8")
        finally:
            os.sched_setaffinity(0, cores)
        assert promised(root) == promised(example.root)
        assert {path.lstat().st_uid for path in root.rglob("*")} == {uid}


@pytest.mark.pipeline
@pytest.mark.parametrize("cpu", ["Haswell", pytest.param("Nehalem", marks=pytest.mark.slow)])
def test_the_same_artifact_on_an_emulated_cpu(built, tmp_path, monkeypatch, cpu):
    """Haswell has AVX2 and nothing newer. Nehalem has no AVX or FMA at all."""
    need(qemu := shutil.which("qemu-x86_64"), "qemu-user")
    toolchain = Toolchain.named(built.root, "onnx")
    python = local.ensure_environment(toolchain) / "bin/python"
    monkeypatch.setenv("EDGEKILN_CACHE", str(tmp_path / "cache"))
    emulated = local.environment_folder(toolchain)
    (emulated / "bin").mkdir(parents=True)
    (emulated / local.READY).touch()
    (emulated / "bin/python").write_text(
        f'#!/bin/sh\necho "$@" >> "{tmp_path}/emulated"\nexec "{qemu}" -cpu {cpu},check=off "{python}" "$@"\n'
    )
    (emulated / "bin/python").chmod(0o755)
    assert command(built.root, "verify", "int8").endswith("int8: identical\n")
    assert {"stages.prepare", "stages.calibrate", "stages.targets.quantize.build"} <= set(
        (tmp_path / "emulated").read_text().split()
    )
