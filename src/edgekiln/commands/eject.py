"""edgekiln eject"""

import argparse

from edgekiln.packed import ARCHIVE
from edgekiln.project.eject import eject
from edgekiln.project.root import find_project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    project = find_project()
    if not (project / ARCHIVE).is_file():
        print("The pipeline's code is in stages/ already.")
        return 0
    print(f"Unpacked {eject(project)} files into stages/, which the project now uses. Commit them.")
    print("Only `configure` will rerun. `edgekiln upgrade` keeps your edits, and `upgrade --pack` packs unedited code.")
    return 0
