"""LiteRT beside ai-edge-quantizer, and OpenVINO beside NNCF."""
