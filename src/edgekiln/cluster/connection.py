"""Joins a running cluster as a Ray driver."""

import importlib.util
import logging
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from urllib.parse import urlsplit

from edgekiln.errors import UserError

ANSWER_SECONDS = 10
RETRIES = 3
FIXED_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # A late call from a thread would otherwise start a cluster of its own.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Under `uv run`, Ray would upload the whole working folder, with the credentials of the DVC remote.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # A job that Ray's memory monitor kills has a count of its own, which has no limit by default.
    "RAY_task_oom_retries": str(RETRIES),
}
DEFAULT_VARIABLES = {
    # Ray's own defaults keep trying for minutes.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_gcs_server_request_timeout_seconds": str(ANSWER_SECONDS),
    "RAY_py_gcs_connect_timeout_s": str(ANSWER_SECONDS),
}


@contextmanager
def connected(address: str) -> Iterator[None]:
    if importlib.util.find_spec("ray") is None:
        raise UserError("--ray needs Ray. Install edgekiln with its `ray` extra, as in: pip install '.[ray]'")
    if address != "auto" and _answering_host(address).is_loopback:
        # Ray would swap loopback for another address of this machine, and find that from the route to a public one.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ.update({**DEFAULT_VARIABLES, **os.environ, **FIXED_VARIABLES})
    import ray

    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        with _native_log_hidden():
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (ray.exceptions.RayError, ConnectionError, RuntimeError, ValueError) as error:
        raise UserError(_explain(address, error)) from None
    signal.signal(signal.SIGTERM, on_terminate)
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _native_log_hidden() -> Iterator[None]:
    """Until it has connected, Ray's C++ part logs to standard error what its exception then repeats."""
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


def _answering_host(address: str) -> IPv4Address | IPv6Address:
    wanted = "the head's HOST:PORT, as `ray start --head` printed it, or `auto`"
    if "://" in address:
        raise UserError(f"--ray takes {wanted}. It cannot use Ray Client or the dashboard, so {address} will not do.")
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        with socket.create_connection((parts.hostname, parts.port), ANSWER_SECONDS) as connection:
            return ip_address(connection.getpeername()[0])
    except ValueError:
        raise UserError(f"--ray takes {wanted}, and {address!r} is neither.") from None
    except OSError as error:
        raise UserError(
            f"no Ray cluster answers at {address}: {error.strerror or error}. Check the address, and that the head is "
            "running, or leave out --ray to build on this machine."
        ) from None


def _explain(address: str, error: Exception) -> str:
    import ray

    said = " ".join(str(error.__cause__ or error).split())
    if isinstance(error, ray.exceptions.AuthenticationError):
        return (
            f"the Ray cluster at {address} needs its token, and this machine has none or another. Set "
            "RAY_AUTH_MODE=token, and copy the head's ~/.ray/auth_token to the same place here."
        )
    if "Version mismatch" in said:
        return f"this machine and the Ray cluster at {address} must have the same Ray and Python. {said}"
    if address == "auto":
        return "no Ray node is running on this machine. Start one with `ray start`, or leave out --ray."
    return (
        f"the Ray cluster at {address} could not be joined. Check that this is the head's own port, and that this "
        f"machine is one of its nodes: `ray start --address {address} --num-cpus 0` makes it one that takes no jobs. "
        f"Ray said: {said}"
    )
