"""Core ML packages: the `coreml` and `evaluate-coreml` stages.

coreml:           stage_in (onnx toolchain), then convert (coreml or coreml-torch)
evaluate-coreml:  feed (onnx), then predict (coreml), then score (onnx)
"""
