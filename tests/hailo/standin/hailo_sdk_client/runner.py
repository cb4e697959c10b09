"""ClientRunner: its states, its arguments, and the folders that it writes to."""

import json
import mmap
import os
import re
import zipfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

import hailo_sdk_client
from hailo_sdk_client import outputs, parser
from hailo_sdk_client.emulator import Emulator, check_samples, hailo_shape
from hailo_sdk_client.exceptions import BackendAllocatorException, require
from hailo_sdk_client.exposed_definitions import InferenceContext, States
from hailo_sdk_client.script import read_script

COMPILER_SETTINGS = {"compiler_optimization_level", "automatic_ddr", "timeout", "width_splitter_defuse"}


def log(level, message):
    print(f"[\x1b[32m{level}\x1b[0m] {message}", flush=True)
    with Path("hailo_sdk.client.log").open("a") as file:
        print(f"{level.upper()} - {message}", file=file)


def _is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


class ClientRunner:
    def __init__(self, *, hw_arch=None, har=None):
        self.state, self.hw_arch, self._context = States.UNINITIALIZED, hw_arch, None
        self._record = {"script": {}}
        if har is not None:
            with zipfile.ZipFile(har) as archive:
                self._record = json.loads(archive.read("record.json"))
                self._source, self._body = (onnx.ModelProto.FromString(archive.read(n)) for n in ("source", "body"))
            require(hw_arch in (None, self._record["arch"]), "the HAR is for another chip")
            self.state, self.hw_arch = States[self._record["state"]], self._record["arch"]
        is_for_hailo8 = hailo_sdk_client.__version__.startswith("3.")
        known = self.hw_arch in outputs.CHIP_CODES and self.hw_arch.startswith("hailo8") == is_for_hailo8
        require(known, f"{self.hw_arch} is not a valid hw arch")

    def _need(self, *states):
        require(self.state in states, f"this call is not valid in the state {self.state.name}")

    def translate_onnx_model(self, model, net_name="model", *, start_node_names=None, end_node_names=None):
        self._need(States.UNINITIALIZED)
        require(isinstance(model, str) and re.fullmatch(r"[A-Za-z]\w*", net_name), "bad model path or net_name")
        for names in (start_node_names, end_node_names):
            require(names is None or (type(names) is list and len(set(names)) == len(names) > 0), f"bad list {names}")
        log("info", f"Translation started on ONNX model {net_name}")
        self._body, self._record["network"] = parser.translate(model, net_name, start_node_names, end_node_names)
        self._record["arguments"] = {"start_node_names": start_node_names, "end_node_names": end_node_names}
        self._source, self.state = onnx.load(model), States.HAILO_MODEL
        return {}, {}

    def get_hn_model(self):
        network, layer = self._record["network"], SimpleNamespace
        return SimpleNamespace(
            get_input_layers=lambda: [
                layer(name=entry["name"], output_shape=[-1, *hailo_shape(entry)], original_names=[entry["original"]])
                for entry in network["inputs"]
            ],
            get_output_layers=lambda: [layer(inputs=[entry["name"]]) for entry in network["outputs"]],
            get_real_output_layers=lambda: [
                layer(name=entry["name"], original_names=entry["original"]) for entry in network["outputs"]
            ],
        )

    def save_har(self, path):
        self._need(States.HAILO_MODEL, States.QUANTIZED_MODEL, States.COMPILED_MODEL)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("record.json", json.dumps(self._record | {"state": self.state.name, "arch": self.hw_arch}))
            archive.writestr("source", self._source.SerializeToString())
            archive.writestr("body", self._body.SerializeToString())

    def load_model_script(self, model_script, append=False):
        self._need(States.HAILO_MODEL, States.QUANTIZED_MODEL)
        path = Path(model_script) if model_script.endswith(".alls") else None
        text, folder = (path.read_text(), path.parent) if path else (model_script, Path("/"))
        settings = read_script(text, folder, self._record["network"])
        if self.state == States.QUANTIZED_MODEL:
            require(settings.keys() <= COMPILER_SETTINGS, "too late for these commands")
            require(append, "this would drop the script that the network was optimized under")
        self._record["script"] = self._record["script"] | settings if append else settings

    def optimize(self, calib_data):
        self._need(States.HAILO_MODEL)
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        script, network = self._record["script"], self._record["network"]
        samples = check_samples(network, calib_data)
        available = len(next(iter(samples.values())))
        count = script.get("calibset_size", min(64, available))
        require(script.get("batch_size", 8) <= count <= available, f"cannot calibrate on {count} of {available}")
        if "optimization_level" not in script:
            log("warning", "Reducing optimization level to 0 (no optimization) because there's no available GPU")
        elif script["optimization_level"] == 2:
            require(script.get("finetune", {}).get("dataset_size", 1024) <= available, "too few images to fine-tune")
        elif script["optimization_level"] > 2:
            require("batch_size" in script.get("adaround", {}), "AdaRound does not take the calibration's batch size")
        log("info", f"Using dataset with {count} entries for calibration")

        emulator, ranges = Emulator(self._body, network, script), {}
        for index in range(count):
            for name, array in emulator.tensors(samples, index).items():
                low, high = ranges.get(name, (np.inf, -np.inf))
                ranges[name] = (min(low, float(array.min())), max(high, float(array.max())))
        for name in script.get("normalization", {}):
            low, high = ranges[name]
            require(low >= 0 and 16 < high <= 255, f"{name} is normalized on the chip, but its data is {low} to {high}")
        self._record["ranges"] = ranges
        self._record["calibration"] = {
            "count": count,
            "mapped": all(map(_is_mapped, samples.values())),
            "peak_kilobytes_before": int(peak[1]),
        }
        self.state = States.QUANTIZED_MODEL

    @contextmanager
    def infer_context(self, kind):
        require(kind in (InferenceContext.SDK_NATIVE, InferenceContext.SDK_QUANTIZED), f"{kind} is not available")
        quantized = kind == InferenceContext.SDK_QUANTIZED
        self._need(States.QUANTIZED_MODEL, States.COMPILED_MODEL, *([] if quantized else [States.HAILO_MODEL]))
        more = (self._record["script"], self._record["ranges"]) if quantized else ()
        self._context = Emulator(self._body, self._record["network"], *more)
        try:
            yield self._context
        finally:
            self._context = None

    def infer(self, context, dataset, *, batch_size=8):
        require(context is self._context is not None, "infer is called outside its context")
        samples = check_samples(self._record["network"], dataset)
        rows = [context.run(samples, index) for index in range(len(next(iter(samples.values()))))]
        results = [np.stack(column) for column in zip(*rows, strict=True)]
        return results if len(results) > 1 else results[0]

    def compile(self):
        self._need(States.QUANTIZED_MODEL)
        try:
            Path(os.environ["VIRTUAL_ENV"], "etc/hailo/dfc/hailo_sdk.core.log").write_text("allocating\n")
        except OSError:
            raise BackendAllocatorException("Compilation failed with unexpected crash") from None
        payload = json.dumps(self._record["script"]).encode() + self._body.SerializeToString()
        self._hef = outputs.make_hef(self.hw_arch, hailo_sdk_client.__version__, payload)
        self.state = States.COMPILED_MODEL
        return self._hef

    def get_hailo_runtime_model(self):
        self._need(States.COMPILED_MODEL)
        require(len(self._record["network"]["inputs"]) == 1, "Multiple inputs is not supported.")
        return outputs.make_hailo_onnx(self._source, self._body, self._record["network"], self._hef)
