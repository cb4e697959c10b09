"""Options that several commands share."""

import argparse
import math
import re
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgekiln.errors import UserError
from edgekiln.project.new_model import NewModel
from edgekiln.project.sources import Sources

if TYPE_CHECKING:
    from edgekiln.parallel.build import Elsewhere

MAX_NAME = 60
STATED = ("mean", "std", "color", "resize")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--jobs", metavar="N", type=positive, help="stages at once (default: one a core)")


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ray", metavar="ADDRESS", help="run the stages on the Ray cluster at HOST:PORT, or `auto`")
    parser.add_argument(
        "--ray-label", metavar="KEY=VALUE", type=_label, action="append", help="use only nodes with this label"
    )
    parser.add_argument("--ray-wait", action="store_true", help="if no node can take a stage, wait for an autoscaler")


def _label(text: str) -> tuple[str, str]:
    word = r"[a-zA-Z0-9](?:[\w.-]{0,61}[a-zA-Z0-9])?"
    if not (found := re.fullmatch(rf"((?:{word}/)?{word})=({word})", text, re.ASCII)):
        raise argparse.ArgumentTypeError(f"expected a node's label, such as team=vision, not {text!r}")
    return found[1], found[2]


def cluster(args: argparse.Namespace) -> "Elsewhere | None":
    if args.ray is None:
        if args.ray_label or args.ray_wait:
            raise UserError("--ray-label and --ray-wait need --ray ADDRESS.")
        return None
    from edgekiln.cluster.executor import Cluster

    return Cluster(args.ray, dict(args.ray_label or ()), args.ray_wait).executor


def add_size(parser: argparse.ArgumentParser) -> None:
    about = "the input's size, where the graph leaves it open"
    parser.add_argument("--size", metavar=("HEIGHT", "WIDTH"), nargs=2, type=positive, help=about)


def _numbers(text: str) -> list[float]:
    try:
        numbers = [float(part) for part in re.split(r"[,\s]+", text.strip("[](), "))]
    except ValueError:
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise argparse.ArgumentTypeError(f"expected a number, or one for each channel as in 124,116,104, not {text!r}")
    return numbers


def add_preprocess(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "preprocessing that you know", "The input is (pixel - mean) / std, for pixels of 0 to 255."
    )
    for key, default in (("mean", 0), ("std", 255)):
        about = f"a number, or one for each channel (default: guessed, or {default} beside the other)"
        group.add_argument(f"--{key}", metavar=key[0].upper(), type=_numbers, nargs="+", help=about)
    group.add_argument(
        "--color", type=str.lower, choices=("rgb", "bgr", "gray", "rgba", "bgra"), help="the channels, in order"
    )
    group.add_argument(
        "--resize", type=str.lower, choices=("stretch", "letterbox", "crop"), help="how an image is fitted"
    )


def stated_preprocess(args: argparse.Namespace) -> dict[str, Any]:
    stated = {key: value for key in STATED if (value := getattr(args, key)) is not None}
    for key in stated.keys() & {"mean", "std"}:
        numbers = [number for part in stated[key] for number in part]
        stated[key] = numbers if len(numbers) > 1 else numbers[0]
    return stated


def add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="say what would change, and change nothing")


def add_model_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument("--model", metavar="MODEL.onnx", type=Path, required=required, help="the float model")
    parser.add_argument(
        "--images", metavar="DIR", type=Path, help="calibration images or video, like those it will see"
    )
    parser.add_argument("--holdout", metavar="DIR", type=Path, help="images to score on (default: a fifth of --images)")
    parser.add_argument(
        "--labels",
        metavar="PATH",
        help="a labels file or folder, a YOLO data.yaml, or the word `folders`; also finds the preprocessing",
    )
    parser.add_argument("--name", help="the model's name in params.yaml (default: from the file's name)")
    parser.add_argument(
        "--target",
        metavar="KIND",
        action="append",
        default=[],
        help="a section of params.yaml to add a first target to; repeat it for several (default: INT8 ONNX)",
    )
    add_size(parser)
    add_preprocess(parser)


def new_model(args: argparse.Namespace, project: Path) -> NewModel:
    if args.model is not None:
        sources = Sources.gather(args.model, args.images, args.holdout, args.labels, project)
    elif args.images or args.holdout or args.labels or args.size or args.target or stated_preprocess(args):
        raise UserError("--images, --labels, --target and the other options describe a model: add --model.")
    else:
        sources = Sources()
    if args.name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", args.name):
        raise UserError(f"--name {args.name!r} cannot be a name. Use letters and digits, with - or _ between.")
    return NewModel(
        args.name or _name_of(args.model or Path("model")), sources, args.size, args.target, stated_preprocess(args)
    )


def print_guesses(project: Path) -> None:
    if count := (project / "params.yaml").read_text(encoding="utf-8").count("# GUESS"):
        print(f"  # check the {count} line{'s' * (count > 1)} marked GUESS in params.yaml, then delete `unconfirmed`")


def _name_of(file: Path) -> str:
    plain = unicodedata.normalize("NFKD", file.stem).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "-", plain)[:MAX_NAME].strip("-_") or "model"
