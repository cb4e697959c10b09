"""Reading, running, cutting and measuring ONNX graphs."""
