"""edgekiln inspect MODEL.onnx"""

import argparse
import json
from pathlib import Path
from typing import Any

from edgekiln import bundled
from edgekiln.commands.options import add_preprocess, add_size, stated_preprocess
from edgekiln.console import human_size, print_table
from edgekiln.errors import UserError
from edgekiln.project.new_model import guessed_lines, print_trials
from edgekiln.project.root import enclosing_project
from edgekiln.project.sources import Sources
from edgekiln.project.tool import inspect_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.onnx", type=Path)
    add_size(parser)
    add_preprocess(parser)
    parser.add_argument("--images", metavar="DIR", type=Path, help="images to try the model on")
    parser.add_argument("--labels", metavar="PATH", help="score formats and preprocessing choices on these labels")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")


def run(args: argparse.Namespace) -> int:
    sources = Sources.gather(args.model, args.images, labels=args.labels)
    facts = inspect_model(
        enclosing_project() or bundled.pipeline_root(), sources, args.size, stated_preprocess(args), count=True
    )
    if facts.get("labels_problem"):
        raise UserError(facts["labels_problem"])
    if args.json:
        print(json.dumps(facts, indent=2))
        return 0
    size, nodes = human_size(facts["size_bytes"]), facts["nodes"]
    print(f"{args.model}: {size}, {nodes:,} nodes, opset {facts['opset']}, IR version {facts['ir_version']}")
    for side in ("inputs", "outputs"):
        print(f"\n{side.capitalize()}")
        print_table(((value["name"], value["dtype"], _shape(value["shape"])) for value in facts[side]), "  ")
    print("\nOperators")
    print_table(facts["ops"].items(), "  ")
    if facts["problem"]:
        print(f"\nIt cannot be built as it is\n  {facts['problem']}")
    else:
        _print_cut(facts["cut"])
        for section, title in facts["preflights"].items():
            _print_preflight(title, facts[section])
    print_trials(facts)
    print("\nSettings for params.yaml")
    print("\n".join(guessed_lines(facts, "  ")))
    return 0


def _shape(shape: list[Any] | None) -> str:
    return "?" if shape is None else f"[{', '.join('?' if side is None else str(side) for side in shape)}]"


def _print_cut(cut: dict[str, Any] | None) -> None:
    print("\nWhere `auto` cuts")
    if cut is None:
        print("  Nowhere: there is no preprocessing or decoding to cut off.")
        return
    print(f"  {cut['head_nodes']} nodes go to the head, and {cut['tail_nodes']} to the tail.")
    starts = [("from", name, "") for name in cut["inputs"]]
    ends = [("to", name, _shape(shape)) for name, shape in zip(cut["outputs"], cut["output_shapes"], strict=True)]
    print_table(starts + ends, "  ")


def _print_preflight(title: str, findings: dict[str, list[str]]) -> None:
    print(f"\n{title}")
    lines = [f"{kind[:-1]}: {text}" for kind in ("errors", "warnings") for text in findings[kind]]
    for line in lines or ["Nothing is known to stand in the way. Only a build can say for sure."]:
        print(f"  {line}")
