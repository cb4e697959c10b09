"""Suggests a new model's first targets and gate, for `edgekiln init` and `edgekiln add`. It runs on the host."""
