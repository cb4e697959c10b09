"""Not a stage: `edgekiln verify` runs it to say where two builds of an ONNX file differ."""
