"""Models whose outputs are written out in the test, so that every score can be worked out on paper.

Image i is one flat grey of level i, and the model looks its outputs up by the level of the middle pixel.
"""

import shutil

import numpy as np
import onnx
from onnx import helper
from PIL import Image

from tests.support.models import parse
from tests.support.project import REPOSITORY

SIDE = 64
WIDTH, HEIGHT = 128, 64


def scripted_model(outputs, batch=1):
    """Each output is an array with one row an image."""
    tables = {name: np.asarray(value) for name, value in outputs.items()}
    tables = {name: value.astype("f4") if value.dtype.kind == "f" else value for name, value in tables.items()}
    model = parse(
        f"""scripted (float[{batch}, 3, {SIDE}, {SIDE}] image) => (int64[{batch}] index) {{
            pixel = Slice(image, starts, ends, axes)
            flat = Reshape(pixel, one_row)
            level = Mul(flat, levels)
            whole = Round(level)
            number = Cast <to = 7> (whole)
            index = Mod(number, count)
        }}""",
        starts=np.array([0, SIDE // 2, SIDE // 2]),
        ends=np.array([1, SIDE // 2 + 1, SIDE // 2 + 1]),
        axes=np.array([1, 2, 3]),
        one_row=np.array([-1]),
        count=np.array(len(next(iter(tables.values())))),
        levels=np.float32(255),
        **{f"table of {name}": table for name, table in tables.items()},
    )
    model.graph.ClearField("output")
    for name, table in tables.items():
        model.graph.node.append(helper.make_node("Gather", [f"table of {name}", "index"], [name]))
        kind = helper.np_dtype_to_tensor_dtype(table.dtype)
        model.graph.output.append(helper.make_tensor_value_info(name, kind, [batch, *table.shape[1:]]))
    return model


def evaluate(project, reference, candidate=None, *, batch=1, gates=None, **settings):
    """Scores the target `t`, whose outputs are `candidate`, against a float model whose outputs are `reference`."""
    (project.root / "data/val").mkdir(exist_ok=True)
    for index in range(len(next(iter(reference.values())))):
        Image.new("RGB", (WIDTH, HEIGHT), (index,) * 3).save(project.root / f"data/val/{index}.png")
    model = {"onnx": project.add_model("data/m.onnx", scripted_model(reference, batch)), "holdout": "data/val"}
    target = {"model": "m", "mode": "dynamic"}
    project.write_params({"models": {"m": model | settings}, "quantize": {"t": target}, "gates": gates or {}})
    (project.root / "artifacts/t").mkdir(parents=True, exist_ok=True)
    onnx.save(scripted_model(candidate or reference, batch), project.root / "artifacts/t/model.onnx")
    write(project, "artifacts/t/provenance.json", '{"stage": "quantize", "files": {}}')
    project.run_stages("plan@m", "prepare@m", "evaluate@t")
    return project.metrics("t")


def write(project, path, text):
    (project.root / path).parent.mkdir(parents=True, exist_ok=True)
    (project.root / path).write_text(text, encoding="utf-8")
    return path


def details(project):
    return project.read_json("build/results/t/details.json")


def doubts(project):
    return [each["message"] for each in project.metrics("t").get("doubts", [])]


def add_stages(project):
    """Enough of the pipeline for `edgekiln check`, without the seconds that DVC takes."""
    shutil.copytree(REPOSITORY / "stages", project.root / "stages", dirs_exist_ok=True)
    shutil.copy(REPOSITORY / "dvc.yaml", project.root)
