"""One image's result: its `embedding`, scaled to a length of 1."""

from typing import Any

import numpy as np

from stages.lib.declare.errors import UserError
from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    return {"embedding": unit_vector(outputs, decoding).tolist()}


def unit_vector(outputs: Arrays, decoding: Decoding) -> np.ndarray:
    value = decoding.one_array(outputs, "An embedding task")
    if value.size < 2 or value.size != max(value.shape):
        raise UserError(
            f"An embedding task needs one vector, and the output has shape {list(value.shape)}. "
            "Change `task.type`, or pool it in a `task.function`."
        )
    vector = np.nan_to_num(value.astype(np.float64).ravel(), posinf=0, neginf=0)
    return (vector / (np.linalg.norm(vector) or 1)).astype(np.float32)
