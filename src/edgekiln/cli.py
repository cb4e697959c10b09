"""The command line. Only the command that was asked for is imported, since every stage pays for start-up."""

import argparse
import atexit
import errno
import gc
import importlib
import signal
import sys
from collections.abc import Sequence
from types import FrameType

from edgekiln.console import say
from edgekiln.errors import AlreadyReported, UserError

COMMANDS = {
    "init": "start a project from a model and its images",
    "add": "add a model to the project, with its first targets",
    "inspect": "show a model's inputs, outputs, operators and likely settings",
    "build": "build what has changed, like `dvc repro`, but several stages at once",
    "sweep": "build every combination of some settings, and name the best that passes",
    "check": "check the metrics against the gates, and exit 1 if one fails",
    "export": "write a folder that runs an artifact with no edgekiln, for an application",
    "measure": "check and time artifacts on a device or on this machine, and record the figures",
    "verify": "rebuild with no cache in another folder, and compare the bytes",
    "doctor": "check the engine, disk, config, files and remote",
    "prune": "delete what removed models and targets left behind",
    "upgrade": "bring the project's pipeline up to this edgekiln's, keeping your edits",
    "eject": "unpack the pipeline's code into stages/, so that you can edit it",
    "toolchain": "list, build and share the toolchains' images",
    "run": "run one stage in its toolchain; dvc.yaml calls this",
}

EPILOG = "exit status: 0 done, 1 failed, 2 wrong usage, 130 interrupted"


def main(argv: Sequence[str] | None = None) -> int:
    # Importing DVC makes many objects and no garbage, and Python would search them again and again, and on exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if argv is None else argv)
    args = _parser(arguments[0] if arguments else "").parse_args(arguments)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, _interrupt)
    try:
        return int(args.handler(args))
    except AlreadyReported:
        pass
    except UserError as error:
        say(f"error: {error}")
    except KeyboardInterrupt:
        say("Interrupted. No partial output was kept. Run the same command again to continue.")
        return 130
    except BrokenPipeError:
        return 141
    except OSError as error:
        say(f"error: {_explain(error)}")
    return 1


def _parser(wanted: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="edgekiln", description="A reproducible build system for edge vision models.", epilog=EPILOG
    )
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name == wanted:
            module = importlib.import_module(f"edgekiln.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(handler=module.run)
    return parser


class _PrintVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"edgekiln {version('edgekiln')}")
        parser.exit()


def _interrupt(number: int, frame: FrameType | None) -> None:
    raise KeyboardInterrupt


def _explain(error: OSError) -> str:
    """A full disk or a missing permission gets a message. Any other OSError is a bug, and keeps its traceback."""
    where = f" ({error.filename})" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"the disk is full{where}. Free some space (`edgekiln prune`, `dvc gc`), then run the command again."
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return f"{error.strerror}{where}. Check who owns it, and that you may read and write it."
    raise error
