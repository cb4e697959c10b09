import io as streams
import pickle
import zipfile

import onnx
import onnx_ir as ir
import pytest

from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.graph.runtime import Session
from tests.support.models import classifier

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}


def zipped():
    content = streams.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr("archive/data.pkl", "")
    return content.getvalue()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "it is empty"),
        (zipped(), "PyTorch"),
        (pickle.dumps({}, protocol=2), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b'\x10\0\0\0\0\0\0\0{"a": {}}', "safetensors"),
        (classifier().SerializeToString()[:2000], "cut short"),
        (b"hello", "looks like text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_onnx_is_told_for_what_it_is(tmp_path, content, expected):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(UserError, match=f"model.onnx is not an ONNX model: .*{expected}"):
        io.load(tmp_path / "model.onnx")


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_external_data_is_read_through_the_links_of_a_dvc_cache(tmp_path, link):
    (tmp_path / "data").mkdir()
    onnx.save(classifier(), tmp_path / "model.onnx", **EXTERNAL)
    for name in ("model.onnx", "weights.bin"):
        getattr(tmp_path / "data" / name, link)(tmp_path / name)
    path = tmp_path / "data/model.onnx"
    assert ir.to_proto(io.load(path)).graph.initializer[0].raw_data == classifier().graph.initializer[0].raw_data
    assert Session(path).outputs == ["logits"]
    assert io.size_bytes(path) == path.stat().st_size + (tmp_path / "weights.bin").stat().st_size


@pytest.mark.parametrize("location", ["../weights.bin", "/weights.bin", "..\\weights.bin"])
def test_external_data_may_not_lie_outside_the_models_folder(tmp_path, location):
    model = classifier()
    onnx.save(model, tmp_path / "model.onnx", **EXTERNAL)
    model.graph.initializer[0].external_data[0].value = location
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(UserError, match="outside the model's folder"):
        io.load(tmp_path / "model.onnx")


def test_missing_or_short_external_data_is_named(tmp_path):
    onnx.save(classifier(), tmp_path / "model.onnx", **EXTERNAL)
    (tmp_path / "weights.bin").write_bytes(b"short")
    with pytest.raises(UserError, match=r"weights\.bin is cut short"):
        io.load(tmp_path / "model.onnx")
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(UserError, match=r"weights\.bin, which is missing"):
        io.load(tmp_path / "model.onnx")


def test_a_large_model_is_saved_beside_a_sidecar_that_does_not_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "MAX_EMBEDDED_BYTES", 100)
    model, sizes = ir.from_proto(classifier()), set()
    for _ in range(2):
        io.save(model, tmp_path / "model.onnx")
        sizes.add((tmp_path / "model.onnx.data").stat().st_size)
    assert len(sizes) == 1
    assert Session(tmp_path / "model.onnx").outputs == ["logits"]
