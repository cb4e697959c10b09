# A classifier and a detector for an Arm Ethos-U55, compiled by Vela with every operator on the NPU.
# No NPU is run: the scores are those of Vela's input on the CPU, and the npu_ metrics are Vela's estimates.
models:
  efficientnet:
    onnx: data/efficientnet_lite0.onnx
    images: data/train
    holdout: data/val
    preprocess: {resize: crop, short_side: 256, interpolation: pil-bicubic, mean: 127, std: 128}
    task: {type: classification}
  yolo:
    onnx: data/yolov5n.onnx
    images: data/train
    holdout: data/val
    labels: data/instances.json
    preprocess: {resize: letterbox, align: top-left}
    task: {type: detection, format: yolov5}

litert:
  efficientnet-u55:
    model: efficientnet
    npu: ethos-u55-128
    optimise: size
    memory_limit: 524288        # bytes of SRAM. The build fails if Vela's plan needs more
  yolo-u55:
    model: yolo
    npu: ethos-u55-128
    cut: {outputs: auto}        # the decoder puts pixels beside scores, which one 8-bit scale cannot hold

gates:
  efficientnet-u55: {npu_share: {min: 100}, npu_ms: {max: 25}, cosine: {min: 0.97}}
  yolo-u55: {npu_share: {min: 100}, npu_ms: {max: 30}, sram_bytes: {max: 1048576}, agreement: {min: 75}}
