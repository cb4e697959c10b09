"""A labelled sample gains `boxes`, as for detection, and `masks`: a JSON list of compressed RLE, one for each box."""

import json
from dataclasses import replace
from pathlib import Path

from stages.lib.labels.common import CROWD, Labels, Sample, Source
from stages.lib.labels.outlines import check_outlined, encoded_mask
from stages.lib.samples.ignored import Ignored
from stages.tasks.detection.labels import as_rows, read_boxes
from stages.tasks.instances.settings import InstancesTask

KEY = "boxes"
FORMATS = ("coco", "yolo", "labelme")


def read(format: str, path: Path, task: InstancesTask, root: Path, samples: list[Sample], ignored: Ignored) -> Labels:
    source = Source(format, path, task, root, samples, ignored)
    found = read_boxes(source, "outlines")
    check_outlined(path, found)
    objects = found.by_sample = {
        index: [each if each.outline else replace(each, ignored=CROWD) for each in row]
        for index, row in found.by_sample.items()
    }
    found.masks = (
        (index, json.dumps([encoded_mask(each, samples[index], path) for each in row]).encode())
        for index, row in sorted(objects.items())
    )
    return as_rows(found)
