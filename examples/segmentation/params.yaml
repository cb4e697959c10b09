# A segmenter with Pascal VOC's 21 classes, such as DeepLabV3, scored on COCO's polygons.
# With a folder of PNG masks as `labels`, a pixel's value is its class, and `category_ids` is not needed.
models:
  deeplab:
    onnx: data/deeplab.onnx
    images: data/train
    holdout: data/val
    labels: data/instances.json
    preprocess: {mean: 127.5, std: 127.5}
    task:
      type: segmentation
      # The COCO id of each class from 1 on. Class 0 is the background.
      category_ids: [5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72]

quantize:
  deeplab-int8: {model: deeplab}

gates:
  deeplab-int8:
    miou: {max_drop: 3}
    agreement: {min: 70}   # needs no labels
