"""The pictures: what the model is given, and the images that got worst, with boxes, masks and keypoints over them."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from pathlib import PurePosixPath
from typing import Any

from stages.lib.declare.task import CLASS_COLORS
from stages.report.markup import SQUEEZED, Box, Content, Html, is_free, join, panel, tag
from stages.report.results import Model, Target

SIDES = ("float", "artifact")
NOTES = {
    "boxes": "Confident detections. A bold box is one that the other side lacks.",
    "masks": "Each pixel in the colour of its class. Class 0 is left clear.",
    "keypoints": "The keypoints that the float model is confident of.",
    "answers": "The three likeliest classes on each side.",
    "neighbours": "The nearest images in the holdout on each side, with their cosines.",
    "strings": "What each side read. The characters that differ are marked.",
}

Shown = dict[str, Any]


def inputs(model: Model) -> Content:
    shown = model.fullest.details.get("inputs")
    if not shown:
        return None
    preprocess = model.fullest.provenance.get("preprocess", {})
    keys = ("function",) if preprocess.get("function") else ("resize", "interpolation", "color", "mean", "std")
    steps = ", ".join(f"{key} {_plain(preprocess[key])}" for key in keys if key in preprocess)
    low, high = min(each["range"][0] for each in shown), max(each["range"][1] for each in shown)
    height, width = shown[0]["size"]
    note = f"{width} \N{MULTIPLICATION SIGN} {height} pixels; {steps}. The values run from {low:g} to {high:g}."
    strip = tag("div.strip", (_figure(_image(each["picture"], each["name"]), _file(each)) for each in shown))
    return panel("What the model is given", note, strip, wide=True)


def worst(target: Target) -> Content:
    cases = [_case(each) for each in target.details.get("worst", [])]
    if not cases or target.details["synthetic"]:
        return None
    first = target.details["worst"][0]
    note = first.get("note") or next((text for key, text in NOTES.items() if key in first), "")
    note += " Dashed boxes are the labels." * any("truth" in each for each in target.details["worst"])
    return panel("The images that got worst", note, tag("div.cases", cases), wide=True)


def _case(shown: Shown) -> Html:
    picture = _figure(_image(shown["picture"], shown["name"]), "input") if "picture" in shown else None
    parts: Content = picture
    if "pictures" in shown:
        parts = [_figure(_image(uri, name), name) for name, uri in shown["pictures"].items()]
    elif picture and shown.keys() & {"boxes", "masks", "keypoints"}:
        counts = {side: f", {len(boxes)} found" for side, boxes in shown.get("boxes", {}).items()}
        parts = [_figure(overlaid(shown, side), side + counts.get(side, "")) for side in SIDES]
    elif "neighbours" in shown:
        parts = [picture, tag("div.answers", (_neighbours(side, shown["neighbours"][side]) for side in SIDES))]
    elif "strings" in shown:
        parts = [picture, tag("div.answers", (_string(side, shown["strings"]) for side in SIDES))]
    elif "answers" in shown:
        parts = [picture, tag("div.answers", (_answers(name, top) for name, top in shown["answers"].items()))]
    facts = [
        f"{name} {shown[key]:.1f} dB"
        for key, name in (("psnr_db", "PSNR"), ("sqnr_db", "SQNR"))
        if shown.get(key) is not None
    ]
    facts = [f"labelled {shown['label']}"] if shown.get("label") else shown.get("facts") or facts[:1]
    legend = (
        [" ", tag("span.swatch", each["class"], style=f"--color:{_color(each['index'])}")]
        for each in shown.get("legend", ())
    )
    caption = tag("p.note", tag("b", _file(shown)), (f" · {fact}" for fact in facts), legend)
    return tag("div.case", tag("div.pair", parts), caption)


def _neighbours(side: str, nearest: list[Shown]) -> Html:
    figures = (
        _figure(
            _image(each["picture"], each["name"]) if "picture" in each else join(_file(each)), f"{each['cosine']:.3f}"
        )
        for each in nearest
    )
    return join(tag("small", side), tag("div.neighbours", figures))


def _string(side: str, strings: dict[str, str]) -> Html:
    own, other = strings[side], next(text for name, text in strings.items() if name != side)
    runs = SequenceMatcher(None, own, other, autojunk=False).get_opcodes()
    parts = (own[a:b] if kind == "equal" else tag("mark", own[a:b]) for kind, a, b, _, _ in runs if a < b)
    return join(tag("small", side), tag("p.string", parts if own else "\N{EM DASH}"))


def _answers(name: str, answers: list[Shown]) -> Html:
    rows = (
        tag(
            "li.right" if answer["right"] else "li",
            tag("span", answer["class"]),
            tag("span", f"{answer['score']:.0%}"),
            style=f"--share:{answer['score']:.0%}",
        )
        for answer in answers
    )
    return join(tag("small", name), tag("ol", rows))


def _color(index: int) -> str:
    return CLASS_COLORS[index % len(CLASS_COLORS)]


def _image(uri: str, description: str) -> Html:
    return tag("img", src=uri, alt=description)


def _figure(picture: Html, caption: str) -> Html:
    return tag("figure", picture, tag("figcaption", caption))


def _file(shown: Shown) -> str:
    return PurePosixPath(shown["name"]).name


def _plain(value: object) -> str:
    if isinstance(value, list):
        return "/".join(map(_plain, value))
    return f"{value:g}" if isinstance(value, float) else str(value)


def overlaid(shown: Shown, side: str) -> Html:
    """`side` is `float` or `artifact`."""
    height, width = shown["size"]
    letter = max(width, height) / 22
    mask = shown.get("masks", {}).get(side)
    drawing = tag(
        "svg",
        _skeletons(shown.get("keypoints", {}).get(side, []), shown.get("links", []), letter),
        (_outline("rect.truth", each["box"], f"labelled {each['class']}") for each in shown.get("truth", ())),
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
                yield tag("line", x1=x1, y1=y1, x2=x2, y2=y2, stroke=_color(index + 1))
        for x, y in filter(None, points):
            yield tag("circle", cx=x, cy=y, r=letter / (6 if len(points) < 30 else 12), fill=_color(index + 1))


def _outline(kind: str, box: list[float], title: str, color: str | None = None) -> Html:
    left, top, right, bottom = map(float, box)
    return tag(kind, tag("title", title), x=left, y=top, width=right - left, height=bottom - top, stroke=color)


def _boxes(boxes: list[Shown], width: int, height: int, letter: float) -> list[Html]:
    """What the other side lacks is drawn bold, and has the first pick of room for its label."""
    outlines, labels = [], []
    taken: list[Box] = []
    for found in sorted(boxes, key=lambda found: found["shared"]):
        left, top, _, bottom = map(float, found["box"])
        color, text = _color(found["index"]), f"{found['class']} {found['score']:.2f}"
        outlines.append(_outline("rect" if found["shared"] else "rect.alone", found["box"], text, color))
        length = min(width, 0.58 * letter * len(text))
        x = float(max(0, min(left, width - length)))
        for y in (top - letter / 3, top + letter, bottom + letter):
            if letter <= y < height and is_free(place := (x, y - letter, x + length, y + letter / 3), taken):
                taken.append(place)
                labels.append(tag("text", text, x=x, y=y, fill=color, textLength=length, lengthAdjust=SQUEEZED))
                break
    return [*outlines, *labels]
