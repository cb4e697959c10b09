"""ONNX's own tests of its operators, through `prepare` and each converter. A case may be refused, but never wrong."""

import contextlib
import warnings
from collections import defaultdict
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.backend.test.case.node import collect_testcases

from stages.lib.convert.proof import SAME
from stages.lib.convert.reference import probes, reference
from stages.lib.declare.errors import UserError
from stages.lib.declare.preprocess import Preprocess
from stages.lib.graph.runtime import Session
from stages.targets.coreml.handoff import Handoff
from stages.targets.coreml.naming import name_features
from stages.targets.coreml.settings import CoremlSettings
from stages.targets.coreml.stage_in import hand_over, rewrite
from stages.targets.litert.convert import Converter
from tests.coreml.sketch import SETTINGS
from tests.coreml.toolchains import call
from tests.litert.building import inside
from tests.support.models import prepared

pytestmark = pytest.mark.pipeline


def agree(expected, actual):
    return all(
        np.shape(actual[name]) == array.shape and np.allclose(actual[name], array, 1e-3, 1e-4, equal_nan=True)
        for name, array in expected.items()
    )


@cache
def cases():
    """Those on float32 that ONNX Runtime passes. As in a real model, every input but the first is a constant."""
    with warnings.catch_warnings(action="ignore"):
        collected = [case for case in collect_testcases() if "_expanded" not in case.name]
    found = {}
    for case in collected:
        (inputs, outputs), graph = case.data_sets[0], case.model.graph
        plain = all(
            isinstance(each, np.ndarray | np.generic) and each.dtype.kind in "fiub" for each in (*inputs, *outputs)
        )
        if not plain or not inputs or inputs[0].dtype != np.float32 or not inputs[0].size:
            continue
        constants = zip(inputs[1:], graph.input[1:], strict=True)
        graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(array), port.name) for array, port in constants
        )
        del graph.input[1:]
        feeds = {graph.input[0].name: np.asarray(inputs[0])}
        expected = {port.name: np.asarray(array) for port, array in zip(graph.output, outputs, strict=True)}
        with contextlib.suppress(UserError):
            if agree(expected, Session(ir.from_proto(case.model), optimize=False).run(feeds)):
                found[case.name] = case.model, feeds, expected
    return found


def in_onnx_runtime(source, feeds, folder):
    return Session(source.model, optimize=False).run(feeds)


def in_litert(source, feeds, folder):
    proof = reference(source.model, probes(source.interface))
    program = Converter(source.model.graph, {}, proof).to_float(source.model)
    *proven, result = inside("run", program, [*proof.inputs, feeds])
    results = iter(proven)
    proof.require("model.tflite", lambda _: next(results), SAME)
    return result


def in_core_ml(source, feeds, folder):
    body = source.model
    features = name_features(body.graph, {})
    adapted = rewrite(body, body.graph, features, Preprocess(), CoremlSettings(model="m"))
    samples = [(each, features.feed(each)) for each in probes(source.interface)]
    folder.mkdir()
    hand_over(Handoff(folder), body, adapted, features, samples, Preprocess(), True)
    call("convert", folder, SETTINGS)
    results = call("run", folder / "model.mlpackage", features.feed(feeds))
    return {each.tensor: each.to_tensor(results[each.name]) for each in features.outputs}


@pytest.mark.parametrize(("run", "fewest"), [(in_onnx_runtime, 796), (in_litert, 576), (in_core_ml, 579)])
def test_a_case_is_right_or_refused(tmp_path, run, fewest):
    outcomes = defaultdict(list)
    for name, (model, feeds, expected) in cases().items():
        try:
            outcome = "right" if agree(expected, run(prepared(model), feeds, tmp_path / name)) else "wrong"
        except UserError:
            outcome = "refused"
        outcomes[outcome].append(name)
    print({outcome: len(names) for outcome, names in outcomes.items()})
    assert outcomes["wrong"] == [] and len(outcomes["right"]) >= fewest
