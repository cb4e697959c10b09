"""The `quantize` stage: a prepared float graph and its statistics become an INT8 or fp16 artifact."""
