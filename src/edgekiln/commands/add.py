"""edgekiln add --model MODEL.onnx --images DIR"""

import argparse

from edgekiln.commands.options import add_model_options, new_model, print_guesses
from edgekiln.project.additions import undo_unfinished
from edgekiln.project.root import changing, find_project
from edgekiln.project.start import add_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser, required=True)


def run(args: argparse.Namespace) -> int:
    project = find_project()
    with changing(project):
        undo_unfinished(project)
        model = new_model(args, project)
        targets = add_model(project, model)
    print(f"\nAdded {model.name} to params.yaml, to be built as {', '.join(targets)}. Next:")
    print_guesses(project)
    print("  dvc repro")
    return 0
