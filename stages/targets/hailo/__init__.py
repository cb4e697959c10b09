"""From ONNX to a HEF, in four stages that each resume from the one before.

    stage            in the onnx toolchain   beside the SDK   in the onnx toolchain
    hailo-parse      export                  parse
    hailo-optimize   feed_calibration        optimize
    hailo-compile                            compile
    evaluate-hailo   (shared) feed           emulate          (shared) score

Code beside the SDK has only what the SDK pins: Python 3.10, numpy 1.23 and an old onnx.
"""
