"""The command line of run.py."""

import argparse
import errno
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any, TextIO

from stages.export.device import timing
from stages.export.device.check import Finding, check_files, findings
from stages.export.device.model import Model, read_manifest
from stages.lib.declare.errors import UserError
from stages.lib.samples.decode import is_array_file
from stages.lib.scoring.store import SampleStore
from stages.lib.step.console import say
from stages.lib.step.files import FOLLOWS, read_json

RESULT_FORMAT = 1


def main(folder: Path) -> int:
    args = _parser().parse_args()
    try:
        if args.check or args.time:
            check_files(folder, read_manifest(folder))
        with _take_standard_output() as out, Model(folder, args.threads) as model:
            return _run(model, args, out)
    except UserError as error:
        say(f"error: {error}")
    except MemoryError:
        say("error: this device ran out of memory.")
    except BrokenPipeError:
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) and not error.filename:
            raise
        say(f"error: {error.strerror}{f' ({error.filename})' if error.filename else ''}.")
    except KeyboardInterrupt:
        return 130
    return 1


def _take_standard_output() -> TextIO:
    """Whatever a runtime or the user's function prints goes to standard error, so that the results stay JSON."""
    results = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return results


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Runs the model in this folder. manifest.json describes it.")
    mode = parser.add_mutually_exclusive_group(required=True)
    about = "an image for each image input, or an .npy or .npz file of inputs. Each sample gets one line of JSON"
    mode.add_argument("images", metavar="IMAGE", nargs="*", default=[], help=about)
    mode.add_argument("--check", action="store_true", help="exit 1 unless the known input gives the known outputs")
    mode.add_argument("--time", action="store_true", help="check, and print the latency as JSON")
    # For `edgekiln measure --holdout`: a file that lists the samples. It prints a tar stream of the body's outputs.
    mode.add_argument("--holdout", type=Path, help=argparse.SUPPRESS)
    about = "a value for an input that has a range (default: the middle of it)"
    parser.add_argument("--input", metavar="NAME=VALUE", type=_named_value, action="append", default=[], help=about)
    parser.add_argument("--threads", metavar="N", type=_positive, default=1, help="for one prediction (default: 1)")
    parser.add_argument("--runs", metavar="N", type=_positive, help="for --time (default: 100, or fewer if it is slow)")
    parser.add_argument("--output", metavar="FILE", type=Path, help="for --time: write the JSON there")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _named_value(text: str) -> tuple[str, Any]:
    name, _, value = text.rpartition("=")
    try:
        return name, json.loads(value)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected NAME=NUMBER, or a list in brackets, not {text!r}") from None


def _run(model: Model, args: argparse.Namespace, out: TextIO) -> int:
    if args.check:
        for reason in model.manifest["verdict"]["reasons"]:
            say(f"warning: this export was forced, and fails its verdict: {reason['message']}")
        found = list(findings(model))
        print(*found, *model.manifest["known"]["notes"], _verdict(found), sep="\n", file=out)
        return int(not all(each.passed for each in found))
    if args.time:
        result = _measurement(model, args.runs)
        if args.output:
            args.output.write_text(json.dumps(result, indent=2) + "\n")
        else:
            print(json.dumps(result, indent=2), file=out)
        return int(not result["check_passed"])
    if args.holdout:
        _stream_outputs(model, read_json(args.holdout)["samples"], out)
    count = 1 if all(map(is_array_file, args.images)) else len(model.processing.image_names)
    for start in range(0, len(args.images), count):
        print(json.dumps(model(*args.images[start : start + count], inputs=dict(args.input))), file=out, flush=True)
    return 0


def _stream_outputs(model: Model, entries: list[dict[str, Any]], out: TextIO) -> None:
    """One sample at a time is on the disk, since a holdout's outputs can take gigabytes."""
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=out.buffer, mode="w|") as archive:
        for index, entry in enumerate(entries):
            outputs = model.run_body(model.processing.load(entry), FOLLOWS in entry)
            SampleStore(Path(folder)).write("outputs", 0, outputs)
            archive.add(Path(folder, "outputs/0.npz"), f"{index}.npz")


def _measurement(model: Model, runs: int | None) -> dict[str, Any]:
    figures, found = timing.measure(model, runs), list(findings(model))
    for each in found:
        if not each.passed:
            say(str(each))
    return {
        "format": RESULT_FORMAT,
        "name": model.manifest["name"],
        "artifact_id": model.manifest["artifact_id"],
        "check_passed": all(each.passed for each in found),
        "check_sqnr_db": min(each.sqnr_db for each in found if each.sqnr_db is not None),
        **figures,
        "device": timing.device_name(),
        **timing.processor(),
        "system": timing.system_name(),
        "runtime": timing.runtime_name(model.manifest["runtime"]),
    }


def _verdict(found: list[Finding]) -> str:
    if all(each.passed for each in found):
        return "The known input gives the known outputs."
    return "The known input does NOT give the known outputs, so the recorded scores may not hold on this device."
