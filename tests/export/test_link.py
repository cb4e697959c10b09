"""Measuring over a real sshd, and what can go wrong there."""

import json
import shlex
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from edgekiln.errors import UserError
from edgekiln.measure.link import Device, exchange
from tests.export.sshd import client_config
from tests.host.conftest import small_disk  # noqa: F401 (a fixture)

pytestmark = pytest.mark.pipeline


def measured(export, config, python=sys.executable, install=False):
    device = Device("pi", "board", config, python and str(python))
    request = {"threads": 1, "runs": 3, "holdout": False, "install": install, "python": device.program}
    files = {path.relative_to(export).as_posix(): path for path in export.rglob("*") if path.is_file()}
    return json.loads(exchange(device, request, files, export.parent / f"outputs-{time.monotonic_ns()}"))


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_the_environment_is_made_once_from_the_pins(export, sshd, capsys):
    first, second = (measured(export, sshd.config, None, install=True) for _ in range(2))
    assert first["check_passed"] and second["check_passed"]
    assert first["runtime"].replace(" ", "==") in (export / "requirements.txt").read_text().splitlines()
    assert capsys.readouterr().err.count("pi: installing numpy==") == 1
    assert sorted(path.name for path in (sshd.folder / "cache/device").iterdir()) == ["environments", "lock"]


def test_a_path_stays_text_and_a_login_script_may_print(export, sshd, tmp_path):
    name = 'it\'s $(touch $HOME$IFS) `false`; "a" python'
    python = script(tmp_path / name, f'printf Welcome; printf Hello >&2; exec {shlex.quote(sys.executable)} "$@"')
    assert measured(export, sshd.config, python)["check_passed"]


def test_a_remote_command_and_a_background_job_do_not_get_in_the_way(export, sshd, tmp_path):
    (tmp_path / "config").write_text(f"{sshd.config.read_text()}RemoteCommand tmux attach\n")
    jobs = tmp_path / "jobs"
    for last in (f'exec {sys.executable} "$@"', "exit 0", "exit 9"):
        python = script(tmp_path / "python", f'if [ "$1" = -c ]; then sleep 100 & echo $! > {jobs}; fi\n{last}')
        try:
            outcome = measured(export, tmp_path / "config", python)["check_passed"]
        except UserError as error:
            outcome = f"ended with status {last[-1]}, and gave no result" in str(error)
        job = psutil.Process(int(jobs.read_text()))
        assert outcome and job.status() != psutil.STATUS_ZOMBIE
        job.kill()


def test_a_python_that_the_pins_are_not_for_is_named(export, sshd):
    manifest = json.loads((export / "manifest.json").read_text())
    (export / "manifest.json").write_text(json.dumps(manifest | {"pythons": ["3.8", "3.9"]}))
    (export / "requirements.txt").write_text("--no-index\nnumpy==1.19.0\n")
    with pytest.raises(
        UserError, match=r"for Python 3\.8 to 3\.9, and it has 3\.1\d\.\d+\. Name another with --python"
    ):
        measured(export, sshd.config, None, install=True)


def test_a_device_that_is_unreachable_or_unknown(export, sshd, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"(?s)could not connect to pi \(board\).*refused.*Nothing was recorded"):
            measured(export, client_config(sshd.folder, closed.getsockname()[1]))
    (tmp_path / "config").write_text(sshd.config.read_text().replace("known_hosts", "absent"))
    with pytest.raises(UserError, match="Host key verification failed"):
        measured(export, tmp_path / "config")


def test_a_device_with_no_python_an_old_one_or_no_packages(export, sshd, tmp_path):
    with pytest.raises(UserError, match=r"has no python9\. Install Python 3\.10 or later"):
        measured(export, sshd.config, "python9")
    older = "import sys; sys.version_info, sys.version = (3, 6, 9), '3.6.9 (default)'"
    old = script(tmp_path / "old", f'exec {sys.executable} -c "{older}; $2"')
    with pytest.raises(UserError, match=r"is version 3\.6\.9\. Install"):
        measured(export, sshd.config, old)
    with pytest.raises(UserError, match="No module named 'numpy'"):
        measured(export, sshd.config, script(tmp_path / "bare", f'exec {sys.executable} -S "$@"'))


@pytest.mark.parametrize("install", [False, True], ids=["with the export", "with the environment"])
def test_a_disk_that_fills(export, sshd, tmp_path, small_disk, install):  # noqa: F811
    (export / "large").write_bytes(bytes((20 if install else 30) << 20))
    python = script(tmp_path / "python", f'EDGEKILN_CACHE={small_disk} exec /usr/bin/python3 "$@"')
    with pytest.raises(UserError, match=r"^on pi \(board\), the disk that holds \S+ is full.*\nNothing was recorded.$"):
        measured(export, sshd.config, python, install)
    assert [path.name for path in small_disk.rglob("*") if path.is_file()] == ["lock"]


def test_a_link_that_drops_leaves_nothing_running(export, sshd, tmp_path):
    started = tmp_path / "started"
    (export / "run.py").write_text(f"import os, time\nos.symlink(str(os.getpid()), {str(started)!r})\ntime.sleep(300)")
    with ThreadPoolExecutor(1) as pool:
        measuring = pool.submit(measured, export, sshd.config)
        while not (started.is_symlink() or measuring.done()):
            time.sleep(0.1)
        running = psutil.Process(int(started.readlink().name))
        agent = running.parent()
        for session in psutil.Process(sshd.pid).children(recursive=True):
            if session.name().startswith("sshd"):
                session.kill()
        with pytest.raises(UserError, match=r"the link to pi \(board\) dropped"):
            measuring.result()
    _, alive = psutil.wait_procs([running, agent], 30)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert not (sshd.folder / "cache/device/work").exists()
