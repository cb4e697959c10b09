"""The rewritten graph against the source, both in ONNX Runtime."""

import pytest

from stages.lib.graph.runtime import Session
from tests.coreml.families import FAMILIES, resize


@pytest.mark.parametrize("family", FAMILIES)
def test_rewriting_changes_no_result(family):
    sketch = FAMILIES[family]
    _, adapted, features = sketch.adapted()
    sketch.assert_same(Session(adapted, optimize=False).run(features.feed(sketch.feeds)))


def test_common_resizes_stay_one_op():
    sketch = resize(13)
    _, adapted, _ = sketch.adapted()
    kinds = {sketch.labels[output.name]: output.producer().inputs[0].producer() for output in adapted.graph.outputs}
    for wanted in ("'asymmetric', 'mode': 'nearest', 'nearest_mode': 'floor'", "'half_pixel', 'mode': 'linear'"):
        assert next(node for label, node in kinds.items() if wanted in label).op_type == "Resize"
