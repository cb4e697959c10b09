# Two kinds of pose model, scored on COCO's keypoints.
models:
  # It finds the people itself. Each box's row ends in 17 keypoints.
  yolo:
    onnx: data/yolo-pose.onnx
    images: data/train
    holdout: data/val
    labels: data/keypoints.json
    preprocess: {resize: letterbox}
    task: {type: pose, format: yolov8}

  # It takes one person, and gives a heatmap for each keypoint. For scoring, each labelled box is cropped.
  # Calibration images are used whole, so crops of people suit it best.
  top-down:
    onnx: data/simplepose.onnx
    images: data/train
    holdout: data/val
    labels: data/keypoints.json
    preprocess: {mean: [123.675, 116.28, 103.53], std: [58.395, 57.12, 57.375]}
    task: {type: pose, format: heatmaps}

quantize:
  yolo-int8:
    model: yolo
    cut: {outputs: auto}   # the decoder stays in float, as tail.onnx
  top-down-int8: {model: top-down}

gates:
  yolo-int8: {agreement: {min: 80}}
  top-down-int8: {keypoint_map: {max_drop: 5}}
