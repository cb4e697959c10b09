"""One artifact in detail: where it loses, and what it was made from."""

import json
from collections.abc import Iterable
from typing import Any

from stages.lib.declare.errors import listing
from stages.lib.declare.metrics import DIFFERENCES, SQNR, Metric
from stages.report import gallery
from stages.report.markup import Content, Html, bars, counted, panel, signed, table, tag, written
from stages.report.overview import alerts, status
from stages.report.results import Target

MOST_ROWS = 8


def artifact(target: Target, declared: Iterable[Metric], opened: bool, with_images: bool) -> Html:
    oldest = target.provenance.get("min_runtime_version")
    summary = tag(
        "summary",
        tag(f"span.dot.{target.color}"),
        tag("h3", target.name),
        tag("span.note", target.kind, f", needs runtime {oldest} or later" if oldest else None),
        status(target),
    )
    panels = [
        gallery.worst(target) if with_images else None,
        _operating_point(target, declared),
        *(
            each(target)
            for each in (_own, _weakest, _confusions, _classes, _tensors, _repairs, _outputs, _kept_float, _cut)
        ),
    ]
    panels += [panel(each["title"], each["note"], bars(each["rows"], target.color)) for each in target.panels]
    reasons = alerts(each for each in target.verdict.findings if each.fails)
    content = reasons, tag("div.panels", panels), _provenance(target.provenance)
    return tag("details.artifact", summary, content, id=f"target-{target.name}", open="" if opened else None)


def _cause(row: dict[str, Any]) -> str:
    return f"weights of {row['node']}" if row["kind"] == "weights" else row["tensor"]


def _tensors(target: Target) -> Content:
    """Only edgekiln's own recipe ranks tensors. Other files have each layer's own error."""
    if not target.layers.get("tensors"):
        return _layers(target)
    rows = [(_cause(row), row["share"], f"{row['share']:.1%}") for row in target.layers["tensors"][:MOST_ROWS]]
    check = target.layers["check"]
    note = (
        f"Each rounding's share of the noise at the last layers, where the simulated SQNR was {check['sqnr_db']} dB "
        f"on {counted(check['samples'], 'calibration sample')}."
    )
    return panel("The tensors that lose most", note, bars(rows, target.color))


def _repairs(target: Target) -> Content:
    if not (repairs := target.layers.get("repairs")):
        return None
    rows = [
        ((_cause(row), tag("small.names", listing(row["nodes"], 3))), f"{row['share']:.1%}", row["action"])
        for row in repairs[:MOST_ROWS]
    ]
    note = f"Without its {counted(len(repairs), 'repair')}, the SQNR would be about "
    note += f"{round(target.layers['check']['unrepaired_sqnr_db'])} dB."
    return panel("What the recipe repaired", note, table(("Tensor", "Noise", "Repair"), rows, "numbers"))


def _own(target: Target) -> Content:
    figures = target.details.get("own", {})
    rows = [
        (name, f"{value:g}", f"{figures[twin]:g}" if (twin := f"float_{name}") in figures else "")
        for name, value in figures.items()
        if not name.startswith("float_")
    ]
    note = "From `task.metric`, averaged over the holdout."
    return panel("Your own figures", note, table(("Figure", "Artifact", "Float"), rows))


def _layers(target: Target) -> Content:
    measured = [layer for layer in target.layers.get("layers", []) if layer.get("sqnr_db") is not None]
    lowest = sorted(measured, key=lambda layer: layer["sqnr_db"])[:MOST_ROWS]
    rows = [(layer["node"], 10 ** (-layer["sqnr_db"] / 20), written(SQNR, layer["sqnr_db"])) for layer in lowest]
    note = f"The lowest SQNR of {counted(len(measured), 'layer')}. A bar is the error that the layer itself adds."
    return panel("The layers that lose most", note, bars(rows, target.color))


def _class_name(row: dict[str, Any]) -> str:
    return str(row["class"]) + (f" ({row['boxes']})" if row["boxes"] else "")


def _class_note(target: Target) -> str:
    labelled = "AP. A class with few labelled boxes (n) is noisy."
    usual = (
        labelled if target.details["classes"][0]["boxes"] else "AP50, with the float model's detections as the truth."
    )
    return str(target.details.get("classes_note") or usual)


def _classes(target: Target) -> Content:
    losses = [(_class_name(row), row["float_ap"] - row["ap"]) for row in target.details.get("classes", [])]
    rows = [(name, loss, signed(-loss)) for name, loss in sorted(losses, key=lambda pair: -pair[1]) if loss > 0]
    if not rows:
        return None
    return panel(
        "The classes that lose most", f"The change in {_class_note(target)}", bars(rows[:MOST_ROWS], target.color)
    )


def _weakest(target: Target) -> Content:
    """Without labels, these are the classes that lose most."""
    if not (target.details.get("labelled") and target.details.get("classes")):
        return None
    weakest = sorted(target.details["classes"], key=lambda row: (row["ap"], -(row["boxes"] or 0)))[:MOST_ROWS]
    rows = [(_class_name(row), f"{row['ap']:.1f}", f"{row['float_ap']:.1f}") for row in weakest]
    note = f"The lowest {_class_note(target)} plots/{target.name}/classes.json has every class."
    return panel("The weakest classes", note, table(("Class", "Artifact", "Float"), rows, "numbers"))


def _confusions(target: Target) -> Content:
    found, is_labelled = target.details.get("confusions", [])[:MOST_ROWS], bool(target.details.get("labelled"))
    header = (
        ("Labelled", "Taken for", "Images", "In float") if is_labelled else ("Float's class", "Taken for", "Images")
    )
    rows = [(row["truth"], row["answer"], str(row["count"]), str(row["float_count"]))[: len(header)] for row in found]
    return panel("The worst confusions", "", table(header, rows, "numbers.pairs"))


def _operating_point(target: Target, declared: Iterable[Metric]) -> Content:
    own = target.details.get("own", {})
    figures = [each for each in declared if each.is_operating_point and each.name in target.metrics.keys() - own.keys()]
    rows = [(each.title, *(written(each, target.metrics.get(key)) for key in each.names)) for each in figures]
    note = "The score threshold with the best F1 on the holdout, and the figures there."
    return panel("The operating point", note, table(("Figure", "Artifact", "Float"), rows, "numbers"))


def _outputs(target: Target) -> Content:
    rows = [
        [row["output"], *(written(metric, row[metric.name]) for metric in DIFFERENCES)]
        for row in target.details.get("outputs", [])
    ]
    return panel("Each output's error", "", table(("Output", "SQNR", "Cosine", "Largest"), rows, "numbers"))


def _kept_float(target: Target) -> Content:
    if target.layers.get("integer_share") is None:
        return None
    kept: dict[str, list[str]] = {}
    for layer in target.layers["layers"]:
        if layer["precision"] == "float":
            kept.setdefault(layer.get("reason") or "", []).append(layer["node"])
    for reason, nodes in target.layers.get("other_float_nodes", {}).items():
        kept.setdefault(reason, []).extend(nodes)
    note = f"{target.layers['integer_share']:.1%} of the arithmetic runs in integers."
    rows = [((reason, tag("small.names", listing(nodes, 3))), str(len(nodes))) for reason, nodes in kept.items()]
    return panel("What stayed in float", note, table(("Why", "Nodes"), rows[:MOST_ROWS], "numbers") or "")


def _cut(target: Target) -> Content:
    cut = target.provenance.get("cut") or {}
    ends = [(end, cut[f"{end}_nodes"]) for end in ("head", "tail") if cut.get(f"{end}_nodes")]
    if not ends:
        return None
    note = " ".join(f"{end}.onnx has {counted(count, 'float node')}." for end, count in ends)
    rows = [(tag("code", name), side) for side in ("input", "output") for name in cut[f"{side}s"][:MOST_ROWS]]
    if unlisted := len(cut["inputs"]) + len(cut["outputs"]) - len(rows):
        note += f" The provenance lists {counted(unlisted, 'more tensor')}."
    return panel(
        "Where it is cut", f"{note} The size is the body's alone.", table(("Tensor", "Body's"), rows, "numbers")
    )


def _provenance(record: dict[str, Any]) -> Content:
    if not record:
        return None
    shown = {key: value for key, value in record.items() if key not in ("format", "name", "model") and value}
    entries = ((tag("dt", key), tag("dd", _described(value))) for key, value in shown.items())
    return tag("details.provenance", tag("summary", "Provenance"), tag("dl", entries))


def _described(value: Any) -> Content:
    if isinstance(value, dict):
        return [
            tag("span.fact", tag("i", key), " ", _described(each)) for key, each in value.items() if each is not None
        ]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
