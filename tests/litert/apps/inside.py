"""Runs with the runtimes that applications have: TensorFlow Lite 2.14, and MediaPipe Tasks."""

import json

import numpy as np
from tflite_runtime.interpreter import Interpreter

from stages.targets.litert.ports import file_inputs, results_of


def run(content, provenance, samples):
    interpreter, results = Interpreter(model_content=content, num_threads=1), []
    interpreter.allocate_tensors()
    for sample in samples:
        for port, array in zip(interpreter.get_input_details(), file_inputs(sample, provenance), strict=True):
            interpreter.set_tensor(port["index"], array)
        interpreter.invoke()
        outputs = (interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details())
        results.append(results_of(outputs, provenance))
    return results


def metadata(path):
    """As MediaPipe's own copy of the published schema reads it, and the class names."""
    from mediapipe.tasks.python.metadata.metadata import MetadataDisplayer

    reader = MetadataDisplayer.with_model_file(str(path))
    files = [reader.get_associated_file_buffer(name).decode() for name in reader.get_packed_associated_file_list()]
    return json.loads(reader.get_metadata_json())["subgraph_metadata"][0], "".join(files).splitlines()


def mediapipe(task, path, frames):
    """The stock task's answer for each RGB frame, or its message if it refuses the file."""
    import mediapipe as mp
    from mediapipe.tasks.python import vision

    images = [mp.Image(image_format=mp.ImageFormat.SRGB, data=np.array(frame)) for frame in frames]
    options = {"output_category_mask": True, "output_confidence_masks": False} if task == "ImageSegmenter" else {}
    try:
        settings = getattr(vision, f"{task}Options")(mp.tasks.BaseOptions(model_asset_path=str(path)), **options)
        with getattr(vision, task).create_from_options(settings) as tool:
            return [
                *map({"ImageClassifier": _best, "ImageSegmenter": _mask, "ObjectDetector": _boxes}[task](tool), images)
            ]
    except (RuntimeError, ValueError) as error:
        return str(error)


def _best(tool):
    def answer(image):
        best = tool.classify(image).classifications[0].categories[0]
        return best.index, best.category_name

    return answer


def _mask(tool):
    return lambda image: (np.array(tool.segment(image).category_mask.numpy_view()), list(tool.labels))


def _boxes(tool):
    def described(found):
        box, (best,) = found.bounding_box, found.categories
        return [box.origin_x, box.origin_y, box.width, box.height], best.score, best.category_name

    return lambda image: [*map(described, tool.detect(image).detections)]
