"""Core ML packages: the `coreml` and `evaluate-coreml` stages.

coreml:           stage_in (onnx toolchain), then convert (coreml or coreml-torch)
evaluate-coreml:  the shared feed step (onnx), then predict (coreml), then the shared score step (onnx)
"""
