"""The INT8 recipe, which every target that quantizes shares. `quantize` gives the order of its steps."""
