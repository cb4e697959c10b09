"""The steps of a project's GitHub Actions workflow that need no build."""

import json
import os
import re
import shutil
import subprocess

import pytest
from ruamel.yaml import YAML

from edgekiln.bundled import template
from edgekiln.project.workflow import WORKFLOW, upgraded_workflow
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


def step(name):
    return next(each for each in JOBS["assemble"]["steps"] if name in (each.get("name"), each.get("uses")))


@pytest.mark.parametrize(("base", "options"), [("HEAD", "--against HEAD"), ("0" * 40, ""), ("", "")])
def test_the_gate_names_the_base_that_the_checkout_fetched_and_fails_with_check(tmp_path, base, options):
    assert JOBS["assemble"]["steps"][0]["with"] == {"fetch-depth": 0}
    (tmp_path / "edgekiln").write_text('#!/bin/sh\necho "$@"; exit 1')
    (tmp_path / "edgekiln").chmod(0o755)
    script = f"git init -q; git commit -q --allow-empty -m first; {step('Gate')['run']}"
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "RUNNER_TEMP": ".", "GITHUB_STEP_SUMMARY": "log", "BASE": base}
    assert subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path, env=os.environ | env).returncode
    assert (tmp_path / "comment.md").read_text().strip() == f"check --md {options}".strip()


def test_a_released_workflow_is_upgraded_and_keeps_the_users_edits(tmp_path):
    new = template("workflow.yml").replace("ubuntu-24.04", "self-hosted")
    gate = '\n        run: edgekiln check --md | tee "$RUNNER_TEMP/comment.md" "$GITHUB_STEP_SUMMARY"'
    old = re.sub(r'(?s)(?<=- name: Gate).*?SUMMARY"', gate, re.sub(r"\n +with:\n.*\n +fetch-depth: 0", "", new))
    (tmp_path / WORKFLOW).parent.mkdir(parents=True)
    (tmp_path / WORKFLOW).write_text(old.replace("shared.html", "index.html"))
    assert upgraded_workflow(tmp_path) == {WORKFLOW: new.encode()}
    (tmp_path / WORKFLOW).write_text(new)
    assert upgraded_workflow(tmp_path) == {}
    assert step("Keep the report")["with"]["path"].split() == ["**/report/shared.html", "**/dvc.lock"]
