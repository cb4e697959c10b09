"""edgekiln eject"""

import argparse

from edgekiln.packed import ARCHIVE
from edgekiln.project.pipeline import eject
from edgekiln.project.root import changing, find_project
from edgekiln.project.settings import keep_in_git, pipeline_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> int:
    project = find_project()
    with changing(project):
        count = eject(project) if (project / ARCHIVE).is_file() else None
        keep_in_git(project, pipeline_files(project))
    if count is None:
        print("The pipeline's code is in stages/ already.")
        return 0
    print(f"Unpacked {count} files into stages/, which the project now uses. Commit them.")
    print("Only `configure` will rerun. `edgekiln upgrade` keeps your edits, and `upgrade --pack` packs unedited code.")
    return 0
