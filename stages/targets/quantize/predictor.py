"""Runs the artifact in ONNX Runtime."""

from stages.lib.graph.session import OnnxPredictor

PREDICTOR = OnnxPredictor
