"""A real sshd on loopback, with keys and configuration of its own."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.support.needs import need

SSHD = "/usr/sbin/sshd"
# The device must reach the package index as this machine does.
PASSED_ON = ("PIP_", "SSL_CERT", "REQUESTS_CA")


def client_config(folder, port):
    """For `ssh -F`. The host is named `board`."""
    path = folder / f"ssh config {port}"
    path.write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/client\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nUserKnownHostsFile {folder}/known_hosts\nGlobalKnownHostsFile /dev/null\n"
        "HostKeyAlias board\nStrictHostKeyChecking yes\nBatchMode yes\n"
    )
    return path


@contextmanager
def running_sshd(folder):
    need(Path(SSHD).is_file() and shutil.which("ssh"), "openssh-server and openssh-client")
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    for key in ("host", "client"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    (folder / "known_hosts").write_text(f"board {(folder / 'host.pub').read_text()}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = {key: value for key, value in os.environ.items() if key.startswith(PASSED_ON)}
    variables |= {"EDGEKILN_CACHE": folder / "cache", "PATH": "/usr/bin:/bin", "HOME": folder}
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/client.pub\n"
        "PidFile none\nStrictModes no\nUsePAM no\nAuthenticationMethods publickey\nDisableForwarding yes\n"
        "PermitUserRC no\nLogLevel INFO\n"
        "SetEnv " + " ".join(f'"{key}={value}"' for key, value in variables.items()) + "\n"
    )
    with subprocess.Popen(
        [SSHD, "-D", "-e", "-f", folder / "sshd_config"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            said = server.stderr.readline()
            assert "listening" in said, said
            yield SimpleNamespace(pid=server.pid, folder=folder, config=client_config(folder, port))
        finally:
            server.terminate()
