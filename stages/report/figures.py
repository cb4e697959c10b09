"""How figures are written."""

from stages.lib.declare.metrics import Metric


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
