"""The steps of a project's GitHub Actions workflow that need no build."""

import json
import shutil
import subprocess

import pytest
from ruamel.yaml import YAML

from edgekiln.bundled import template
from tests.support.needs import need

JOBS = YAML(typ="safe").load(template("workflow.yml"))["jobs"]
BOT, MARKER = {"login": "github-actions[bot]"}, "<!-- edgekiln check -->"
OTHERS = [{"id": 1, "user": BOT, "body": "Coverage is 90%"}, {"id": 2, "user": {"login": "someone"}, "body": MARKER}]
# Answers a listing through jq, as `gh api --jq` does, and records any other request.
GH = """#!/bin/sh
if [ "$3" = --paginate ]; then exec jq -r "$5" "$RUNNER_TEMP/comments.json"; fi
echo "$2 $4" >> "$RUNNER_TEMP/requests"
"""


@pytest.mark.parametrize(
    "comments, request_made",
    [
        (OTHERS, "repos/o/r/issues/7/comments POST"),
        ([{"id": 3, "user": BOT, "body": f"{MARKER}\nold"}, *OTHERS], "repos/o/r/issues/comments/3 PATCH"),
    ],
)
def test_only_its_own_comment_is_replaced(tmp_path, comments, request_made):
    need(shutil.which("jq"), "jq")
    (tmp_path / "gh").write_text(GH)
    (tmp_path / "gh").chmod(0o755)
    (tmp_path / "comments.json").write_text(json.dumps(comments))
    (tmp_path / "comment.md").write_text("new\n")
    env = {"PATH": f"{tmp_path}:/usr/local/bin:/usr/bin:/bin", "RUNNER_TEMP": tmp_path}
    [script] = [step["run"] for step in JOBS["assemble"]["steps"] if step.get("name") == "Comment"]
    command = ["bash", "-eo", "pipefail", "-c", script]
    subprocess.run(command, env=env | {"GITHUB_REPOSITORY": "o/r", "NUMBER": "7"}, check=True)
    assert (tmp_path / "requests").read_text() == f"{request_made}\n"
    assert (tmp_path / "body.md").read_text() == f"{MARKER}\nnew\n"


def test_micromamba_is_installed_before_the_images_are_built():
    steps = [step.get("uses") or step["run"] for step in JOBS["models"]["steps"]]
    assert any("setup-micromamba" in step for step in steps[: steps.index("edgekiln toolchain push")])


def test_a_project_with_no_targets_skips_the_matrix_and_still_assembles():
    assert "!= '[]'" in JOBS["target"]["if"]
    assert "!failure()" in JOBS["assemble"]["if"] and "models" in JOBS["assemble"]["needs"]
