"""Pascal VOC labels: an XML file for each image, with a class name and corners for each object."""

import math
from pathlib import Path
from xml.etree import ElementTree

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import ORIENTED
from stages.lib.labels.classes import ClassNumbers
from stages.lib.labels.common import DIFFICULT, MAX_BYTES, Labelled, Labels, Source, check_size
from stages.lib.labels.matching import match_files
from stages.lib.step.files import read_text


def read_voc(source: Source) -> Labels:
    files = source.files(".xml")
    matches = match_files(files, source)
    every_name = (_name(each) for file in files for each in _parse(file).findall("object"))
    numbers = ClassNumbers(source.task, source.listed_names(), every_name)
    labels = Labels({}, numbers.names, numbers.ranked, in_sorted_order=numbers.ranked is not None)
    for index, file in matches.items():
        document = _parse(file)
        check_size(file, source.samples[index], document.findtext("size/width"), document.findtext("size/height"))
        labels.by_sample[index] = [
            Labelled(_corners(each, file), numbers.of_name(_name(each), str(file)), DIFFICULT * _is_difficult(each))
            for each in document.findall("object")
        ]
    return labels


def _parse(file: Path) -> ElementTree.Element:
    try:
        document = ElementTree.fromstring(read_text(file, MAX_BYTES).lstrip())
    except ElementTree.ParseError as error:
        raise UserError(f"{file} is not valid XML: {error}.") from None
    if document.tag != "annotation":
        raise UserError(f"{file} is not a Pascal VOC file: it starts with <{document.tag[:40]}>, not <annotation>.")
    return document


def _name(element: ElementTree.Element) -> str:
    return element.findtext("name", "").strip()


def _is_difficult(element: ElementTree.Element) -> bool:
    return element.findtext("difficult", "").strip().casefold() in ("1", "true")


def _corners(element: ElementTree.Element, file: Path) -> list[float]:
    if element.find("robndbox") is not None:
        raise UserError(f"{file}: the object {_name(element)[:40]!r} has a <robndbox>. {ORIENTED}")
    texts = [element.findtext(f"bndbox/{key}", "") for key in ("xmin", "ymin", "xmax", "ymax")]
    try:
        left, top, right, bottom = box = [float(text.replace(",", ".")) for text in texts]
        if all(math.isfinite(value) and abs(value) < 1e9 for value in box) and left <= right and top <= bottom:
            return box
    except ValueError:
        pass
    raise UserError(
        f"{file}: the object {_name(element)[:40]!r} needs a <bndbox> with xmin, ymin, xmax and ymax in pixels, "
        f"the smaller first, not {str(texts)[:60]}."
    )
