"""A model that is run a segment at a time, to bound the memory, gives the same bytes."""

import numpy as np
import onnx_ir as ir
import pytest

from stages.lib.graph import io, runtime
from stages.lib.graph.runtime import Fetcher
from stages.lib.step import parallel
from tests.quantize.building import Noise, quantized
from tests.quantize.networks import FAMILIES
from tests.support.models import prepared


@pytest.mark.parametrize("family", ["unet", "detector"])
def test_a_small_memory_budget_changes_no_byte(family, monkeypatch):
    whole = quantized(FAMILIES[family]())
    monkeypatch.setattr(runtime, "SEGMENT_BYTES", 12_000)
    monkeypatch.setattr(parallel, "MEMORY_BUDGET", 1)
    split = quantized(FAMILIES[family]())
    assert ir.to_proto(split.model) == ir.to_proto(whole.model) and split.explanation == whole.explanation


def test_no_batch_passes_the_budget_and_large_samples_get_fewer_workers(monkeypatch):
    model = prepared(FAMILIES["unet"]()).model
    names = [value.name for node in model.graph for value in node.outputs]
    (feeds,) = Noise(model, 1)
    expected = {name: array for batch in Fetcher(model, names).batches(feeds) for name, array in batch.items()}

    monkeypatch.setattr(runtime, "SEGMENT_BYTES", 40_000)
    monkeypatch.setattr(parallel, "worker_count", lambda: 8)
    assert Fetcher(model, names).workers == 8
    monkeypatch.setattr(parallel, "MEMORY_BUDGET", 400_000 + runtime._COPIES_OF_WEIGHTS * io.weight_bytes(model))
    split = Fetcher(model, names)
    batches = [dict(batch) for batch in split.batches(feeds)]
    assert split.workers == 2 and max(sum(array.nbytes for array in batch.values()) for batch in batches) <= 40_000
    np.testing.assert_equal({name: array for batch in batches for name, array in batch.items()}, expected)
