"""Real servers on loopback, which the tests start and stop."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import threading
import urllib.error
import urllib.request

from tests.host.standin import wait_for
from tests.support.needs import need

S3_KEY, S3_SECRET, BUCKET = "edgekiln-test", "not-a-real-secret", "models"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def _serving(command, folder, port):
    need(shutil.which(command[0]), f"{command[0]} on PATH")
    log = folder / "server.log"
    with log.open("w") as output, subprocess.Popen(command, cwd=folder, stdout=output, stderr=output) as server:

        def answers():
            assert server.poll() is None, log.read_text()
            try:
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    f"http://127.0.0.1:{port}/", timeout=5
                )
            except OSError as error:
                return isinstance(error, urllib.error.HTTPError)
            return True

        try:
            wait_for(answers, 120)
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def failing_link(address, after_bytes):
    """Yields an address that leads to the server at `address`, until that many bytes have been sent to it."""
    sent = 0

    def carry(source, sink, counts):
        nonlocal sent
        with contextlib.suppress(OSError):
            while (block := source.recv(4096)) and sent < after_bytes:
                sent += len(block) * counts
                sink.sendall(block)
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def serve(listener, stack):
        with contextlib.suppress(OSError):
            while True:
                client = stack.enter_context(listener.accept()[0])
                server = stack.enter_context(socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))))
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
        threading.Thread(target=serve, args=(listener, stack), daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def http(folder):
    """Serves a folder's files, read-only. Yields its address."""
    [port] = free_ports(1)
    with _serving([sys.executable, "-m", "http.server", "--bind", "127.0.0.1", str(port)], folder, port):
        yield f"http://127.0.0.1:{port}"


@contextlib.contextmanager
def registry(folder):
    """Debian's docker-registry. Yields its HOST:PORT."""
    folder.mkdir()
    [port] = free_ports(1)
    storage = {"filesystem": {"rootdirectory": str(folder / "store")}}
    (folder / "config.yml").write_text(
        json.dumps({"version": 0.1, "storage": storage, "http": {"addr": f"127.0.0.1:{port}"}})
    )
    with _serving(["docker-registry", "serve", "config.yml"], folder, port):
        yield f"127.0.0.1:{port}"


@contextlib.contextmanager
def s3(folder):
    """SeaweedFS, with one bucket behind one key. Yields its address."""
    folder.mkdir()
    options = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(options))
    identity = {"name": "tests", "credentials": [{"accessKey": S3_KEY, "secretKey": S3_SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [
        *("weed", "server", "-s3", "-s3.config=s3.json", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-master.peers=none"),
        *(f"-{option}={port}" for option, port in zip(options, ports, strict=True)),
    ]
    address = f"http://127.0.0.1:{ports[0]}"
    with _serving(command, folder, ports[0]):
        s3_client(address).create_bucket(Bucket=BUCKET)
        yield address


def s3_client(address):
    import botocore.session

    return botocore.session.get_session().create_client(
        "s3", "us-east-1", endpoint_url=address, aws_access_key_id=S3_KEY, aws_secret_access_key=S3_SECRET
    )
