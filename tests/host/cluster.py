"""A real Ray cluster in namespaces whose only network is loopback, since Ray looks up public addresses by default.

Its nodes cannot see `projects`, and have caches of their own. Everything in it ends with the process that made it.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from edgekiln.files import cache_folder

ADDRESS = "127.0.0.1:6399"
# With a name server that cannot be reached, each node would wait seconds for a look-up.
ISOLATE = """
ip link set lo up
mount --bind "$1/hosts" /etc/hosts
mount --bind "$1/resolv.conf" /etc/resolv.conf
exec "$2" -Sc 'import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()'
"""
HIDE = 'mount -t tmpfs tmpfs "$1"; shift; exec "$@"'
UNSHARE = ("unshare", "--net", "--pid", "--mount", "--fork", "--mount-proc", "--kill-child")


def can_isolate():
    programs = all(map(shutil.which, ("unshare", "nsenter", "ip")))
    return programs and subprocess.run([*UNSHARE, "true"], capture_output=True).returncode == 0


class Cluster:
    def __enter__(self):
        # Ray's sockets need a short path.
        self.folder = Path(tempfile.mkdtemp(prefix="ray-", dir="/tmp"))
        self.projects = self.folder / "projects"
        self.projects.mkdir()
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
        (self.folder / "resolv.conf").touch()
        (self.folder / "token").write_text(secrets.token_hex(32))
        self.variables = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "RAY_TMPDIR": str(self.folder),
            # Other tests run beside these, and would starve workers that yield to them.
            "RAY_worker_niceness": "0",
        }
        self.nodes, self._started = {}, 0
        command = [*UNSHARE, "sh", "-ec", ISOLATE, "sh", self.folder, sys.executable]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "the namespaces could not be made"
        self._first_process = psutil.Process(self._holder.pid).children()[0].pid
        return self

    def __exit__(self, *_):
        self._holder.communicate()
        for node in self.nodes.values():
            node.wait()
        shutil.rmtree(self.folder)

    def start(self, *command, cwd="/", env=None, **options):
        """Starts a command inside. The process that is returned is its parent."""
        enter = ["nsenter", f"--target={self._first_process}", "--net", "--pid", "--mount", "env", f"--chdir={cwd}"]
        env = {name: value for name, value in (os.environ | self.variables | (env or {})).items() if value is not None}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **options}
        return subprocess.Popen([*enter, *command], env=env, text=True, start_new_session=True, **options)

    def start_head(self):
        self._start_node("head", "--head", "--port=6399", "--num-cpus=0", "--include-dashboard=false")

    def start_worker(self, name, *options, cpus=1, env=None):
        self._start_node(name, f"--address={ADDRESS}", f"--num-cpus={cpus}", *options, env=env)

    def cache(self, name):
        return self.folder / name / "cluster"

    def kill(self, name):
        """As a power cut would."""
        node = self.nodes.pop(name)
        processes = psutil.Process(node.pid).children(recursive=True)
        for send in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    send(process)
        node.kill()
        node.wait()

    def _start_node(self, name, *options, env=None):
        """One at a time, since nodes that start together pick the same ports."""
        if not (cache := self.folder / name).exists():
            cache.mkdir()
            for shared in ("environments", "bases", "wheels", "contexts"):
                (cache / shared).symlink_to(cache_folder(shared))
        self._started += 1
        ports, log = 20_000 + 1000 * self._started, self.folder / f"{name}.log"
        with log.open("w") as output:
            self.nodes[name] = self.start(
                *("unshare", "--mount", "sh", "-ec", HIDE, "sh", self.projects),
                *(Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats", *options),
                *("--node-ip-address=127.0.0.1", f"--node-name={name}", "--object-store-memory=200000000"),
                *(f"--min-worker-port={ports}", f"--max-worker-port={ports + 999}"),
                env={"EDGEKILN_CACHE": str(cache), "EDGEKILN_RUNTIME": None, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdout=output,
            )
        while "This command will now block" not in log.read_text():
            assert self.nodes[name].poll() is None, log.read_text()
            time.sleep(0.2)
