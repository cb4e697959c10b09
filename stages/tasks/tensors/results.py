"""One image's result: the `outputs` by name, each with its `shape` and its `values` in row-major order."""

from collections.abc import Mapping
from typing import Any

from stages.lib.samples.preprocessing import Geometry
from stages.lib.scoring.decoding import Arrays, Decoding, numbers


def results(outputs: Arrays, geometry: Geometry, decoding: Decoding) -> dict[str, Any]:
    arrays = compared_arrays(outputs, decoding).items()
    return {"outputs": {name: {"shape": list(value.shape), "values": value.ravel().tolist()} for name, value in arrays}}


def compared_arrays(outputs: Arrays, decoding: Decoding) -> Arrays:
    if decoding.function is None:
        return decoding.chosen(outputs)
    result = decoding.call(outputs)
    if isinstance(result, Mapping) and result:
        return {str(name): numbers(value) for name, value in result.items()}
    return {"result": numbers(result)}
