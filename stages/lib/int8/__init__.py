"""The INT8 recipe, which every target that quantizes shares."""
