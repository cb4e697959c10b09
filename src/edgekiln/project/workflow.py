"""The GitHub Actions workflow, which GitHub reads only at the top of a repository."""

import json
import os
import re
from pathlib import Path

from edgekiln.bundled import template
from edgekiln.errors import UserError
from edgekiln.programs import git
from edgekiln.project.pipeline import Files

WORKFLOW = ".github/workflows/edgekiln.yml"


def git_top(folder: Path) -> Path | None:
    """The top of the git repository that `folder` lies in, or would once it is made."""
    existing = next(parent for parent in (folder, *folder.parents) if parent.is_dir())
    return Path(top) if (top := git(existing, "rev-parse", "--show-toplevel")) else None


def workflow_files(project: Path) -> Files:
    """Keyed by the path from the project."""
    top = git_top(project) or project
    if (top / WORKFLOW).exists():
        raise UserError(f"{top / WORKFLOW} is there already, and nothing is overwritten. Rename or remove it first.")
    folder = json.dumps(project.relative_to(top).as_posix(), ensure_ascii=False)
    if "${{" in folder:
        raise UserError(
            f"GitHub would run the ${{{{ in the folder name {folder} as an expression, and it cannot be escaped there. "
            "Rename the folder, or leave out --github."
        )
    text = template("workflow.yml").replace("working-directory: .\n", f"working-directory: {folder}\n")
    return {os.path.relpath(top / WORKFLOW, project): text.encode()}


def upgraded_workflow(project: Path) -> Files:
    """Nothing, unless the workflow still uploads the holdout's pictures, or gates with no base. Other edits stay."""
    path = (git_top(project) or project) / WORKFLOW
    if not path.is_file():
        return {}
    before, new = path.read_bytes(), template("workflow.yml").encode()
    after = before.replace(b"**/report/index.html", b"**/report/shared.html")
    for old, wanted in (
        (rb"(pull-requests: write\s+steps:\s+- uses: \S+)(?=\s+- )", rb"\n +with:\n.*\n +fetch-depth: 0"),
        (rb"(- name: Gate)\s+run: edgekiln check --md \| tee \S+ \S+", rb"(?s)(?<=- name: Gate).*?STEP_SUMMARY\""),
    ):
        [lines] = re.findall(wanted, new)
        after = re.sub(old, rb"\1" + lines, after)
    return {} if after == before else {os.path.relpath(path, project): after}
