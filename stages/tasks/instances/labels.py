"""A labelled sample gains `boxes`, as for detection, and `masks`: a JSON list of compressed RLE, one for each box."""

import json
from dataclasses import replace

from stages.lib.labels.common import Labels, Source
from stages.lib.labels.outlines import check_outlined, encoded_mask
from stages.tasks.detection.labels import as_rows, read_objects
from stages.tasks.instances.settings import InstancesTask

FORMATS = ("coco", "yolo")


def read(source: Source[InstancesTask]) -> Labels:
    found = read_objects(source, "outlines")
    check_outlined(source.path, found)
    objects = found.by_sample = {
        index: [each if each.outline else replace(each, crowd=True) for each in row]
        for index, row in found.by_sample.items()
    }
    found.masks = (
        (index, json.dumps([encoded_mask(each, source.samples[index], source.path) for each in row]).encode())
        for index, row in sorted(objects.items())
    )
    return as_rows(found)
