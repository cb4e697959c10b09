# A face restorer with a second input, `w`, that trades fidelity for quality. Three INT8 versions, side by side in
# latency and PSNR. With no such model at hand, `python standin.py data` writes both files.
models:
  restorer:
    onnx: data/restorer.onnx
    images: data/faces
    samples: 32
    inputs: {w: {range: [0, 1]}}
    preprocess: {size: [512, 512], interpolation: lanczos, mean: 127.5, std: 127.5}
    task: {type: image, range: [-1, 1]}

cut: {}

quantize:
  dynamic: {model: restorer, mode: dynamic}
  static: {model: restorer}
  existing: {model: restorer, from: data/restorer_int8.onnx}

coreml: {}
hailo: {}

gates:
  static: {psnr_db: {min: 35}}
