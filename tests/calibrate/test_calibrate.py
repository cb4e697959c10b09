import numpy as np
import onnx_ir as ir
import pytest
from onnxruntime.quantization import CalibrationDataReader, create_calibrator

from stages.lib.declare.errors import UserError
from stages.lib.graph import io
from stages.lib.graph.calibrator import GRID_BITS, Calibrator, Statistics, round_outward
from stages.lib.graph.runtime import Session
from stages.lib.step import parallel
from tests.support.models import classifier, parse, prepared
from tests.support.zoo import model_path

MIXED = """g (float[1, 3, 48, 48] x) => (float[1, 16, 576] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, w)  s = Sigmoid(c)  m = Mul(c, s)  r = Relu(c)
    joined = Concat <axis = 1> (m, r)  p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (joined)
    flat = Reshape(p, shape)  y = Tanh(flat)
}"""


@pytest.fixture(scope="module")
def model():
    return prepared(parse(MIXED, w=(8, 3, 3, 3), shape=np.array([1, 16, 576]))).model


def feeds_for(model, count):
    """The first is ten times the rest, as in the report of ranges lost to a memory limit."""
    source, random = model.graph.inputs[0], np.random.default_rng(0)
    return [{source.name: random.standard_normal(source.shape.numpy(), "f4") * (1 if i else 10)} for i in range(count)]


def saved(statistics, folder):
    folder.mkdir()
    statistics.save(folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def assert_ranges_equal_the_runtimes(model, feeds, folder):
    class Reader(CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self):
            return next(self.remaining, None)

    io.save(model, folder / "model.onnx")
    theirs = create_calibrator(folder / "model.onnx", augmented_model_path=str(folder / "augmented.onnx"))
    theirs.collect_data(Reader())
    expected, ours = theirs.compute_data(), Calibrator(model).gather(feeds)
    assert set(expected) == set(ours)
    for name, tensor in ours.items():
        bounds = [bound.item() for bound in expected[name].range_value]
        step = max(map(abs, bounds)) / 2 ** (GRID_BITS - 1)
        assert (tensor.low, tensor.high) == pytest.approx(bounds, abs=step / 100), name
        assert round_outward(tensor.low, tensor.high) == pytest.approx(bounds, abs=1.02 * step), name


def test_ranges_equal_those_of_the_runtimes_calibrator(model, tmp_path):
    assert_ranges_equal_the_runtimes(model, feeds_for(model, 10), tmp_path)


@pytest.mark.zoo
def test_ranges_equal_the_runtimes_on_a_real_detector(tmp_path):
    model = prepared(ir.to_proto(io.load(model_path("yolov5n_320")))).model
    feeds = [{"images": np.random.default_rng(seed).random((1, 3, 320, 320), "f4")} for seed in range(2)]
    assert_ranges_equal_the_runtimes(model, feeds, tmp_path)


def test_histograms_give_the_quantiles_of_measured_and_derived_tensors(model):
    feeds = feeds_for(model, 12)
    statistics = Calibrator(model).gather(feeds)
    session = Session(model, fetch=list(statistics))
    runs = [session.run(feed) for feed in feeds]
    for name, tensor in statistics.items():
        values = np.concatenate([run[name].ravel() for run in runs])
        assert tensor.counts.sum() == pytest.approx(values.size, rel=0.01), name
        for share in (0.05, 0.5, 0.9):
            found = tensor.values[np.searchsorted(np.cumsum(tensor.counts), share * tensor.counts.sum())]
            assert found == pytest.approx(np.quantile(values, share), rel=0.05, abs=0.02), (name, share)


def test_statistics_depend_on_neither_order_nor_threads_and_survive_saving(model, tmp_path, monkeypatch):
    feeds = feeds_for(model, 10)
    monkeypatch.setattr(parallel, "worker_count", lambda: 1)
    forward = saved(Calibrator(model).gather(feeds), tmp_path / "forward")
    monkeypatch.setattr(parallel, "worker_count", lambda: 4)
    assert saved(Calibrator(model).gather(feeds[::-1]), tmp_path / "backward") == forward
    assert saved(Statistics.load(tmp_path / "forward"), tmp_path / "again") == forward


def test_tensors_whose_shape_varies_or_is_empty_are_gathered():
    text = """g (float[1, 6] x) => (float[n] y) {
        zero = Constant <value_float = 0.0> ()  above = Greater(x, zero)  row = Squeeze(above)
        y = Compress(x, row) }"""
    calibrator = Calibrator(prepared(parse(text)).model)
    none, two = {"x": -np.ones((1, 6), "f4")}, {"x": np.array([[-1, 2, 3, -1, -1, -1]], "f4")}
    found = calibrator.gather([none, two])["y"]
    assert (found.low, found.high, found.counts.sum(), found.fault) == (2, 3, 2, None)
    assert calibrator.gather([none])["y"].high == 0


def test_a_range_that_is_not_finite_names_the_tensor_and_the_sample():
    model = prepared(parse("g (float[1, 4] x) => (float[1, 4] y) { logs = Log(x)  y = Identity(logs) }")).model
    statistics = Calibrator(model).gather([{"x": np.full((1, 4), v, "f4")} for v in (1, 0)], ["grey.png", "black.png"])
    statistics.require_finite(["x"])
    with pytest.raises(UserError, match=r"'y' holds NaN or infinity for black\.png"):
        statistics.require_finite(["y"])


@pytest.mark.parametrize("bound", [1.0, 6.0, 0.5, 255.0, 0.3, 17.77, 1e-6])
def test_the_grid_hides_a_last_bit(bound):
    nudged = [float(np.nextafter(np.float32(bound), np.float32(toward))) for toward in (0, bound, 1e9)]
    assert len({round_outward(low, high) for high in nudged for low in (-bound * 1e-7, 0.0)}) == 1


def calibrate(project, model, **settings):
    entry = {"onnx": project.add_model("data/net.onnx", model), "images": project.add_images("data/images", 6)}
    project.write_params({"models": {"net": entry | settings}, "quantize": {"small": {"model": "net"}}})
    project.run_stages("plan@net", "prepare@net", "calibrate@net")
    return Statistics.load(project.root / "build/models/net/statistics")


def test_filling_a_fixed_batch_skews_no_histogram(project):
    single, padded = (calibrate(project, classifier(batch=batch))["logits"] for batch in (1, 4))
    assert (padded.low, padded.high) == pytest.approx((single.low, single.high))
    assert padded.counts.sum() == 4 * single.counts.sum() == 4 * 5 * 5
    assert np.average(padded.values, weights=padded.counts) == pytest.approx(
        np.average(single.values, weights=single.counts), abs=1e-3
    )


def test_the_range_of_the_input_is_shown(project, capsys):
    calibrate(project, parse("g (float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) { y = Conv(x, w) }", w=(4, 3, 1, 1)))
    assert "the input 'x' ranged from 0" in capsys.readouterr().err


def test_a_model_with_no_static_target_is_not_calibrated(project):
    entry = {"onnx": project.add_model("data/net.onnx", classifier()), "images": project.add_images("data/images", 3)}
    targets = {"quantize": {"half": {"model": "net", "mode": "fp16"}}, "coreml": {"ios": {"model": "net"}}}
    project.write_params({"models": {"net": entry}} | targets)
    project.run_stages()
    assert project.read_json("build/config/calibrate/net.json")["steps"] == []
