"""From ONNX to a HEF, in four stages that each resume from the one before.

    stage            in the onnx toolchain   with the SDK     in the onnx toolchain
    hailo-parse      export                  parse
    hailo-optimize   feed_calibration        optimize
    hailo-compile                            compile
    evaluate-hailo   (shared) feed           emulate          (shared) score

Code that runs in the SDK's toolchain has only the packages that the SDK pins: Python 3.10, numpy 1.23 and an old onnx.
"""
