"""edgekiln init DIR --model MODEL.onnx --images DIR"""

import argparse
import shlex
from pathlib import Path

from edgekiln.commands.options import add_model_options, new_model, print_guesses
from edgekiln.files import write_files
from edgekiln.project.additions import undo_unfinished
from edgekiln.project.root import changing, is_project
from edgekiln.project.settings import keep_in_git
from edgekiln.project.start import start_project
from edgekiln.project.workflow import workflow_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="made if missing; may lie in a git or DVC repository")
    add_model_options(parser, required=False)
    parser.add_argument("--github", action="store_true", help="add a GitHub Actions workflow, to a new or old project")


def run(args: argparse.Namespace) -> int:
    project = args.folder.resolve()
    if args.github and args.model is None and is_project(project):
        files = workflow_files(project)
        write_files(project, files)
        keep_in_git(project, files)
        print(f"Wrote {args.folder / next(iter(files))}. Its first lines say what to set in the repository.")
        return 0
    with changing(project):
        is_resumed = not is_project(project) and undo_unfinished(project)
        committed = start_project(project, new_model(args, project), github=args.github, is_resumed=is_resumed)

    print(f"\nStarted a project in {args.folder}. Next:")
    if project != Path.cwd():
        print(f"  cd {shlex.quote(str(args.folder))}")
    print_guesses(project)
    if args.model is None:
        print("  edgekiln add --model MODEL.onnx --images DIR")
    if not committed:
        print("  git add . && git commit -m 'Start an edgekiln project'")
    print("  dvc repro")
    return 0
