"""OpenVINO IR, from the float graph or from edgekiln's INT8."""
