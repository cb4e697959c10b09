"""Options that several commands share."""

import argparse
import re
import unicodedata
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.project.new_model import NewModel
from edgekiln.project.sources import Sources

MAX_NAME = 60


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def add_jobs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-j", "--jobs", metavar="N", type=positive, help="stages at once (default: one a core)")


def add_size(parser: argparse.ArgumentParser) -> None:
    about = "the input's size, where the graph leaves it open"
    parser.add_argument("--size", metavar=("HEIGHT", "WIDTH"), nargs=2, type=positive, help=about)


def add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="say what would change, and change nothing")


def add_model_options(parser: argparse.ArgumentParser, *, required: bool) -> None:
    parser.add_argument("--model", metavar="MODEL.onnx", type=Path, required=required, help="the float model")
    parser.add_argument("--images", metavar="DIR", type=Path, help="calibration images, like those it will see in use")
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


def new_model(args: argparse.Namespace, project: Path) -> NewModel:
    if args.model is not None:
        sources = Sources.gather(args.model, args.images, args.holdout, args.labels, project)
    elif args.images or args.holdout or args.labels or args.size or args.target:
        raise UserError("--images, --holdout, --labels, --size and --target describe a model: add --model.")
    else:
        sources = Sources()
    if args.name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", args.name):
        raise UserError(f"--name {args.name!r} cannot be a name. Use letters and digits, with - or _ between.")
    return NewModel(args.name or _name_of(args.model or Path("model")), sources, args.size, args.target)


def print_guesses(project: Path) -> None:
    if count := (project / "params.yaml").read_text(encoding="utf-8").count("# GUESS"):
        print(f"  # check the {count} line{'s' * (count > 1)} marked GUESS in params.yaml")


def _name_of(file: Path) -> str:
    plain = unicodedata.normalize("NFKD", file.stem).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_]+", "-", plain)[:MAX_NAME].strip("-_") or "model"
