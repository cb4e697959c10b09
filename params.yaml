# The demo. `make` assembles data/ and builds all of this. Every key: docs/params.md.
models:
  resnet18:
    onnx: data/models/resnet18.onnx
    images: data/train   # 68 crops of 17 photos
    holdout: data/val    # 80 crops of 5 other photos
    samples: all
    holdout_samples: all
    preprocess:
      resize: crop
      short_side: 235
      interpolation: pil-bicubic
      mean: [123.675, 116.28, 103.53]
      std: [58.395, 57.12, 57.375]
    task: {type: classification}

cut:
  resnet18-features: {model: resnet18, cut: {outputs: [flatten]}}   # the backbone; the classifier is its tail.onnx

quantize:
  resnet18-int8: {model: resnet18}

coreml:
  resnet18-ios: {model: resnet18, holdout_samples: 80}

litert:
  resnet18-android: {model: resnet18}

hailo: {}

gates:
  resnet18-int8: {cosine: {min: 0.99}, size_bytes: {max: 13000000}}
  resnet18-ios: {cosine: {min: 0.999}}
  resnet18-android: {cosine: {min: 0.99}, xnnpack_share: {min: 100}}
