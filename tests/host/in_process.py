"""Runs the host's child processes in the tests' own, where starting Python would take most of a test's time.

The host, DVC and the steps are the real ones. A project whose code has been edited still gets real processes.
"""

import contextlib
import io
import os
import runpy
import subprocess
import sys
import threading
import warnings
from concurrent.futures import Future
from pathlib import Path
from unittest import mock

from edgekiln.cli import main
from edgekiln.packed import ARCHIVE, code_root, is_packed
from edgekiln.parallel.executor import LocalExecutor
from edgekiln.run import step
from edgekiln.run.job import IN_BUILD
from stages.lib.declare.errors import UserError
from stages.lib.step.job import EXIT_USER_ERROR, Job
from stages.step import main_of
from tests.support.project import REPOSITORY

# The tests' own environment has this toolchain's packages.
OWN_PYTHONS = (sys.executable, "/environments/onnx-")
# A sweep configures its rows in threads, and the process has only one working directory and one set of streams.
_ONE_AT_A_TIME = threading.RLock()


def run_in_process(monkeypatch):
    real_step, real_program, real_stage = step.run_tethered, step.capture, LocalExecutor.start

    def run_step(shell, command, cwd, env=None, output=None, once_started=None):
        python, _, _, module, job_file, scratch = command
        if not (any(part in python for part in OWN_PYTHONS) and _is_unedited(cwd)):
            return real_step(shell, command, cwd, env, output, once_started)
        if once_started:
            once_started()
        with _ONE_AT_A_TIME, contextlib.chdir(cwd), contextlib.redirect_stderr(io.StringIO()) as said:
            try:
                status = main_of(module)(Job.load(Path(job_file), Path(scratch))) or 0
            except UserError as error:
                print(f"error: {error}", file=sys.stderr)
                status = EXIT_USER_ERROR
        sys.stderr.write(said.getvalue()) if output is None else os.write(output, said.getvalue().encode())
        return status

    def run_program(command, cwd, *, text, env):
        if not _is_unedited(cwd):
            return real_program(command, cwd, text=text, env=env)
        streams = {"stdin": io.StringIO(text), "stdout": io.StringIO(), "stderr": io.StringIO()}
        with contextlib.chdir(cwd), mock.patch.multiple(sys, argv=command[2:], **streams), warnings.catch_warnings():
            # Another test may have imported the module.
            warnings.filterwarnings("ignore", category=RuntimeWarning, module="runpy")
            try:
                runpy.run_module(command[2], run_name="__main__")
                status = 0
            except SystemExit as stop:
                status = stop.code
        return subprocess.CompletedProcess(command, status, streams["stdout"].getvalue(), streams["stderr"].getvalue())

    def run_stage(executor, stage):
        if not _is_unedited(stage.folder):
            return real_stage(executor, stage)
        done, said = Future(), io.StringIO()
        with contextlib.chdir(stage.folder), contextlib.redirect_stderr(said), mock.patch.dict(os.environ):
            os.environ[IN_BUILD] = "1"
            done.set_result(main([*stage.arguments, *stage.label.split("@")[1:]]) == 0)
        executor._view.lines(stage.title, said.getvalue().encode())
        return done

    monkeypatch.setattr(step, "run_tethered", run_step)
    monkeypatch.setattr(step, "capture", run_program)
    monkeypatch.setattr(LocalExecutor, "start", run_stage)
    monkeypatch.setattr(LocalExecutor, "expect", lambda *_: None)


def _sources(root):
    top, found = f"{root}/stages", {}
    for parent, folders, files in os.walk(top):
        folders[:] = set(folders) - {"__pycache__"}
        for name in files:
            with open(f"{parent}/{name}", "rb") as file:  # noqa: PTH123 (this runs for every file, before every step)
                found[parent[len(top) :], name] = file.read()
    return found


_OURS = _sources(REPOSITORY)
_ARCHIVES = {}


def _is_unedited(project):
    """The host keeps packed code the same as its archive, so each archive is compared only once."""
    if not is_packed(project := Path(project)):
        return _sources(code_root(project)) == _OURS
    if (archive := (project / ARCHIVE).read_bytes()) not in _ARCHIVES:
        _ARCHIVES[archive] = _sources(code_root(project)) == _OURS
    return _ARCHIVES[archive]
