"""NumPy's files can be read from several threads."""

import ast
import gc
import io
import sys
import time

import numpy as np
import pytest

from stages.lib.samples.decode import decode_arrays
from stages.lib.scoring.store import SampleStore
from stages.lib.step.arrays import read_array
from stages.lib.step.parallel import ordered_map


@pytest.fixture
def switching_threads():
    """Python then changes threads while it builds a syntax tree, as a finalizer can make it do."""
    before = gc.get_threshold()
    gc.callbacks.append(lambda *_: sys._getframe(1).f_code is ast.parse.__code__ and time.sleep(1e-4))
    gc.set_threshold(1, 10**9, 10**9)
    yield
    gc.set_threshold(*before)
    gc.callbacks.pop()


@pytest.mark.parametrize("reader", ["labels", "samples", "store"])
def test_arrays_are_read_right_while_threads_take_turns(tmp_path, switching_threads, reader):
    array, store = np.arange(6.0).reshape(1, 2, 3), SampleStore(tmp_path)
    np.save(content := io.BytesIO(), array)
    store.write("some", 0, {"": array})
    read = {
        "labels": lambda: read_array(content.getvalue()),
        "samples": lambda: decode_arrays(content.getvalue())[""],
        "store": lambda: store.read("some", 0)[""],
    }[reader]

    def at_depth(depth):
        return at_depth(depth - 1) if depth else read()

    assert all(np.array_equal(each, array) for each in ordered_map(at_depth, [*range(7)] * 3, workers=4))
