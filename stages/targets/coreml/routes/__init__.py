"""From the adapted ONNX graph to a MIL program. Each module imports only in its own toolchain."""
