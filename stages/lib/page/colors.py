"""The colours of classes on a photo."""

COLORS = ("#ffd23f", "#4cc9f0", "#ff8fa3", "#80ed99", "#c8a2ff", "#ffa552", "#f1f5f9", "#5eead4")


def class_color(index: int) -> str:
    return COLORS[index % len(COLORS)]
