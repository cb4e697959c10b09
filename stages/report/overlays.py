"""Boxes, masks and keypoints, drawn over a picture."""

from collections.abc import Iterator
from typing import Any

from stages.lib.page.colors import class_color
from stages.report.charts import Box, is_free
from stages.report.markup import Html, tag

# Fonts differ, so a label is fitted to the room that it was given.
SQUEEZED = "spacingAndGlyphs"
Shown = dict[str, Any]


def overlaid(shown: Shown, side: str) -> Html:
    """`side` is `float` or `artifact`."""
    height, width = shown["size"]
    letter = max(width, height) / 22
    mask = shown.get("masks", {}).get(side)
    drawing = tag(
        "svg",
        _skeletons(shown.get("keypoints", {}).get(side, []), shown.get("links", []), letter),
        _boxes(shown.get("boxes", {}).get(side, []), width, height, letter),
        viewBox=f"0 0 {width} {height}",
        font_size=letter,
        stroke_width=letter / 4,
    )
    layer = tag("img.layer", src=mask, alt=f"the {side} masks") if mask else None
    return tag("div.boxes", tag("img", src=shown["picture"], alt=shown["name"]), layer, drawing)


def _skeletons(objects: list[list[Any]], links: list[list[int]], letter: float) -> Iterator[Html]:
    for index, points in enumerate(objects):
        for first, second in links:
            if points[first] and points[second]:
                (x1, y1), (x2, y2) = points[first], points[second]
                yield tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=class_color(index + 1))
        for x, y in filter(None, points):
            yield tag("circle", cx=x, cy=y, r=letter / (6 if len(points) < 30 else 12), fill=class_color(index + 1))


def _boxes(boxes: list[Shown], width: int, height: int, letter: float) -> list[Html]:
    """What the other side lacks is drawn bold, and has the first pick of room for its label."""
    outlines, labels = [], []
    taken: list[Box] = []
    for found in sorted(boxes, key=lambda found: found["shared"]):
        left, top, right, bottom = map(float, found["box"])
        color, text = class_color(found["index"]), f"{found['class']} {found['score']:.2f}"
        kind, size = "rect" if found["shared"] else "rect.alone", {"width": right - left, "height": bottom - top}
        outlines.append(tag(kind, tag("title", text), x=left, y=top, **size, stroke=color))
        length = min(width, 0.58 * letter * len(text))
        x = float(max(0, min(left, width - length)))
        for y in (top - letter / 4, top + letter, bottom + letter):
            if letter <= y < height and is_free(place := (x, y - letter, x + length, y), taken):
                taken.append(place)
                labels.append(tag("text", text, x=x, y=y, fill=color, textLength=length, lengthAdjust=SQUEEZED))
                break
    return [*outlines, *labels]
