"""The float model runs once for all its targets, and no score depends on that."""

import shutil

import pytest

from edgekiln.run.memo import MEMOS
from tests.host.team import command, edit, hashes
from tests.support.models import classifier

pytestmark = pytest.mark.pipeline


def test_later_targets_read_the_first_ones_float_pass(project, tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEKILN_RUNTIME", "local")
    model = {
        "onnx": project.add_model("data/net.onnx", classifier()),
        "holdout": project.add_images("data/val", 6),
        "task": {"type": "classification"},
    }
    targets = {"half": {"model": "net", "mode": "fp16"}, "dynamic": {"model": "net", "mode": "dynamic"}}
    project._copy("stages", "dvc.yaml")
    count = tmp_path / "count"
    edit(
        project.root / "stages/lib/scoring/baseline.py",
        "        outputs = self",
        f"        open({str(count)!r}, 'a').write('.')\n        outputs = self",
    )

    def prepare():
        project.write_params({"models": {"net": model}, "quantize": targets})
        project.build(skip=("evaluate", "benchmark"))
        command(project.root, "run", "configure")

    def float_runs(name):
        count.write_text("")
        command(project.root, "run", "evaluate", name)
        return len(count.read_text())

    prepare()
    assert float_runs("dynamic") == 6
    assert float_runs("half") == 0
    computed = hashes(project.root, "metrics", "plots", "build/results")
    assert float_runs("dynamic") == 0
    assert hashes(project.root, "metrics", "plots", "build/results") == computed

    # What is damaged, or what there is no room for, is computed again.
    [first] = (project.root / MEMOS).glob("*/")
    size = (first / "2").stat().st_size
    (first / "2").write_bytes((first / "2").read_bytes()[:-9])
    # Damage that leaves a file readable: a pixel's bit, and another sample's content.
    flipped = bytearray((first / "3").read_bytes())
    flipped[size // 2] ^= 1
    (first / "3").write_bytes(flipped)
    (first / "4").write_bytes((first / "5").read_bytes())
    assert float_runs("dynamic") == 3
    assert hashes(project.root, "metrics", "plots", "build/results") == computed

    monkeypatch.setenv("EDGEKILN_MEMO_LIMIT", str(7 * size))
    model["onnx"] = project.add_model("data/net.onnx", classifier(seed=1))
    prepare()
    assert [float_runs("dynamic"), float_runs("half")] == [6, 3]
    assert not first.exists()

    model["preprocess"] = {"mean": 9}
    prepare()
    assert float_runs("half") == 6

    # With one target, nobody would read it.
    del targets["dynamic"]
    shutil.rmtree(project.root / MEMOS)
    prepare()
    assert (float_runs("half"), (project.root / MEMOS).exists()) == (6, False)
