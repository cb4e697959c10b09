"""Labelled objects from any of the formats that have them, with a count of those that no score will show."""

from dataclasses import replace

from stages.lib.labels.coco import read_coco
from stages.lib.labels.common import CROWD, DIFFICULT, Labels, Source, Wanted
from stages.lib.labels.labelme import read_labelme
from stages.lib.labels.voc import read_voc
from stages.lib.labels.yolo import read_yolo
from stages.lib.step.console import say

REASONS = {CROWD: "marked as a crowd (`iscrowd`)", DIFFICULT: "marked as difficult"}


def read_objects(source: Source, wanted: Wanted, ids: str | list[int], first: int | None = None) -> Labels:
    """Each sample gets a list of `Labelled`. `ids` is `task.category_ids`, and `first` is as for `ClassNumbers`."""
    if source.format == "coco":
        found = read_coco(source, ids, wanted, first)
    elif source.format == "yolo":
        found = read_yolo(source, wanted, first)
    else:
        found = read_voc(source) if source.format == "voc" else read_labelme(source, first)
    if {each.ignored for row in found.by_sample.values() for each in row} == {CROWD}:
        say(f"{source.path} marks every object as a crowd, as brush tools do for any mask, so each is scored as one.")
        without_crowds(found)
    return found


def without_crowds(found: Labels) -> None:
    found.by_sample = {index: [replace(each, ignored=0) for each in row] for index, row in found.by_sample.items()}


def count_objects(found: Labels, wanted: Wanted) -> None:
    for each in (each for row in found.by_sample.values() for each in row):
        if each.ignored:
            found.left_out[REASONS[each.ignored]] += 1
        elif wanted == "outlines" and not each.outline:
            found.left_out["without an outline"] += 1
        elif wanted == "keypoints" and not each.is_marked:
            found.set_aside["without keypoints"] += 1
        else:
            found.scored += 1
