"""The parts of the page: tables, panels, figures and charts.

Every plain string is escaped, so that a user's names stay text. Charts are inline SVG and CSS, and need no script.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from typing import TypeAlias

from stages.lib.declare.metrics import Metric

WIDTH, HEIGHT = 480, 270
LEFT, RIGHT, TOP, BOTTOM = 46, 14, 24, 42
LETTER_WIDTH, LINE_HEIGHT, LONGEST_LABEL = 6.8, 14, 28
SQUEEZED = "spacingAndGlyphs"

Box = tuple[float, float, float, float]


class Html(str):
    """Markup, as opposed to text."""


Content: TypeAlias = "str | Iterable[Content] | None"


def join(*children: Content) -> Html:
    parts = []
    for child in children:
        if isinstance(child, str):
            parts.append(child if isinstance(child, Html) else escape(child))
        elif child is not None:
            parts.append(join(*child))
    return Html("".join(parts))


def tag(selector: str, *children: Content, **attributes: object) -> Html:
    """`selector` is a name and its classes, such as 'td.number'. An attribute's underscores become hyphens."""
    name, *classes = selector.split(".")
    attributes = {"class": " ".join(filter(None, classes)) or None, **attributes}
    written = "".join(
        f' {key.replace("_", "-")}="{escape(f"{value:.1f}" if isinstance(value, float) else str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>" + ("" if name in ("img", "meta") else f"{join(*children)}</{name}>"))


def table(header: Sequence[str], rows: Sequence[Iterable[Content]], kind: str = "") -> Html | None:
    """Each cell carries its column's name, which a narrow screen shows in place of the header."""
    head = tag("thead", tag("tr", (tag("th", cell, scope="col") for cell in header)))
    cells = ([tag("td", cell, data_name=name) for name, cell in zip(header, row, strict=True)] for row in rows)
    body = tag("tbody", (tag("tr", row) for row in cells))
    return tag("div.scroll", tag(f"table.{kind}", head, body)) if rows else None


def panel(title: str, note: str, content: Content, wide: bool = False) -> Html | None:
    """None if there is nothing to show."""
    heading = tag("h4", title), tag("p.note", note) if note else None
    return None if content is None else tag("div.panel.wide" if wide else "div.panel", heading, content)


def written(metric: Metric, value: float | None) -> str:
    if value is None:
        return "\N{EN DASH}"
    if metric.unit == "bytes":
        unit, size = next((pair for pair in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)) if value >= pair[1]), ("B", 1))
        return f"{round(value / size, 2):.4g} {unit}"
    if metric.unit == "ms":
        return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"
    return f"{value:,.{metric.digits}f} {metric.unit}".rstrip()


def signed(value: float) -> str:
    return f"{value:+.2f}".replace("-", "\N{MINUS SIGN}") if round(value, 2) else "±0"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


@dataclass(frozen=True)
class Point:
    name: str
    color: str
    x: float
    y: float
    margin: float = 0.0
    """Half the height of its error bar."""


def ticks(low: float, high: float) -> list[float]:
    """About five round numbers that enclose the range."""
    rough = ((high - low) or abs(high) or 1) / 5
    power = 10 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / step)
    return [round(step * index, 12) for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def scatter(
    points: Sequence[Point], x_title: str, y_title: str, source: tuple[float | None, float | None], ceiling: float
) -> Html:
    """The x axis starts at 0. A dashed line marks the float model: its score or, where it has none, its cost."""
    cost, level = source
    low, high = min(point.y - point.margin for point in points), max(point.y + point.margin for point in points)
    low, high = (
        max(low, min(0, *(point.y for point in points))),
        min(high, max(ceiling, *(point.y for point in points))),
    )
    margin = max(0.12 * (high - low), 0.5)
    xs = ticks(0, 1.05 * max(cost or 0, *(point.x for point in points)))
    ys = ticks(max(low - margin, min(low, 0)), min(high + margin, max(high, ceiling)))

    def across(x: float) -> float:
        return LEFT + x / xs[-1] * (WIDTH - LEFT - RIGHT)

    def down(y: float) -> float:
        return TOP + (ys[-1] - y) / (ys[-1] - ys[0]) * (HEIGHT - TOP - BOTTOM)

    parts = [tag("line.grid", x1=LEFT, x2=WIDTH - RIGHT, y1=down(y), y2=down(y)) for y in ys]
    parts += [tag("text.tick", f"{y:g}", x=LEFT - 7, y=down(y) + 4, text_anchor="end") for y in ys]
    parts += [tag("text.tick", f"{x:g}", x=across(x), y=HEIGHT - BOTTOM + 17, text_anchor="middle") for x in xs]
    parts.append(tag("text.tick", x_title, x=(LEFT + WIDTH - RIGHT) / 2, y=HEIGHT - 5, text_anchor="middle"))
    if level is not None:
        parts.append(tag("line.level", x1=LEFT, x2=WIDTH - RIGHT, y1=down(level), y2=down(level)))
    elif cost is not None:
        parts.append(tag("line.level", x1=across(cost), x2=across(cost), y1=TOP, y2=HEIGHT - BOTTOM))
        parts.append(tag("text.name.float", "float", x=across(cost), y=TOP - 3, text_anchor="middle"))
    places = [(across(point.x), down(point.y)) for point in points]
    taken: list[Box] = [(x - 6, y - 6, x + 6, y + 6) for x, y in places]
    for point, (x, _) in zip(points, places, strict=True):
        if point.margin:
            top, bottom = down(min(point.y + point.margin, ys[-1])), down(max(point.y - point.margin, ys[0]))
            shape = f"M{x - 3:.1f} {top:.1f}h6m-3 0V{bottom:.1f}m-3 0h6"
            parts.append(tag(f"path.error.{point.color}", d=shape))
            taken.append((x - 1, top, x + 1, bottom))
    unlabelled = []
    for point, (x, y) in zip(points, places, strict=True):
        figures = f"{point.x:.4g}, {point.y:g}" + f" \N{PLUS-MINUS SIGN} {point.margin:g}" * bool(point.margin)
        parts.append(tag(f"circle.{point.color}", tag("title", f"{point.name}: {figures}"), cx=x, cy=y, r=5.5))
        label = _shortened(point.name)
        if (box := _free_place(x, y, LETTER_WIDTH * len(label), taken)) is None:
            unlabelled.append(tag(f"span.swatch.{point.color}", f"{point.name}: {figures}"))
            continue
        taken.append(box)
        nearest = min(max(x, box[0]), box[2]), min(max(y, box[1]), box[3])
        if math.dist(nearest, (x, y)) > LINE_HEIGHT:
            parts.insert(0, tag(f"line.leader.{point.color}", x1=x, y1=y, x2=nearest[0], y2=nearest[1]))
        # Fonts differ, so a label is fitted to the room that it was given.
        parts.append(
            tag(
                f"text.name.{point.color}",
                label,
                x=box[0],
                y=box[3] - 3,
                textLength=box[2] - box[0],
                lengthAdjust=SQUEEZED,
            )
        )
    chart = tag(
        "svg.chart", parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=f"{y_title} against {x_title}"
    )
    return join(chart, tag("p.note", ([each, " "] for each in unlabelled)) if unlabelled else None)


def _shortened(name: str) -> str:
    """In the middle, since the names of a model's targets start alike."""
    half = LONGEST_LABEL // 2
    return name if len(name) <= LONGEST_LABEL else f"{name[: half - 1]}…{name[-half:]}"


def _free_place(x: float, y: float, width: float, taken: list[Box]) -> Box | None:
    """The nearest place where a label fits. In a crowd there may be none."""
    beside = [(x + 9, y - 7), (x - 9 - width, y - 7)]
    rises = [rise for step in range(8) for rise in (-22 - 15 * step, 8 + 15 * step)]
    around = [(left, y + rise) for rise in rises for left in (x - width / 2, x + 4, x - 4 - width)]
    for left, top in around[:1] + beside + around[1:]:
        right, bottom = left + width, top + LINE_HEIGHT
        inside = left >= LEFT and right <= WIDTH and top >= TOP and bottom <= HEIGHT - BOTTOM
        if inside and is_free((left, top, right, bottom), taken):
            return left, top, right, bottom
    return None


def is_free(box: Box, taken: list[Box]) -> bool:
    left, top, right, bottom = box
    return not any(left < other[2] and other[0] < right and top < other[3] and other[1] < bottom for other in taken)


def bars(rows: Sequence[tuple[str, float, str]], color: str) -> Html | None:
    """Rows of a name, a length and the figure to print."""
    longest, cells = max([1e-9, *(length for _, length, _ in rows)]), []
    for name, length, figure in rows:
        bar = tag("span.bar", style=f"width:{100 * max(length, 0) / longest:.1f}%")
        cells += [tag("span.key", name), tag("span.track", bar), tag("span.figure", figure)]
    return tag(f"div.bars.{color}", cells) if rows else None
