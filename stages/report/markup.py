"""HTML in which every plain string is escaped, so that a user's names stay text, and how figures are written."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import TypeAlias

from stages.lib.declare.metrics import Metric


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


def table(header: Sequence[str], rows: Iterable[Iterable[Content]], kind: str = "") -> Html:
    """Each cell carries its column's name, which a narrow screen shows in place of the header."""
    head = tag("thead", tag("tr", (tag("th", cell, scope="col") for cell in header)))
    cells = ([tag("td", cell, data_name=name) for name, cell in zip(header, row, strict=True)] for row in rows)
    body = tag("tbody", (tag("tr", row) for row in cells))
    return tag("div.scroll", tag(f"table.{kind}", head, body))


def panel(title: str, note: str, *content: Content, wide: bool = False) -> Html:
    return tag(
        "div.panel.wide" if wide else "div.panel", tag("h4", title), tag("p.note", note) if note else None, content
    )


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
