"""The container that a step runs in. It has no network and no credentials, and can write only to scratch."""

import csv
import hashlib
import io
import os
import re
from collections.abc import Mapping
from pathlib import Path

from edgekiln.files import cache_folder
from edgekiln.toolchain.engine import PLATFORM, Engine
from edgekiln.toolchain.mounts import PROJECT, read_only_mounts
from edgekiln.toolchain.spec import Toolchain

SCRATCH = "/scratch"
ISOLATED = (
    *("--rm", "--pull=never", f"--platform={PLATFORM}", "--network=none", "--read-only"),
    *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--security-opt=label=disable"),
)

# Docker copies these from its client's settings into every container that leaves them unset, passwords and all.
PROXY_VARIABLES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")


def container_command(
    engine: Engine, toolchain: Toolchain, image: str, scratch: Path, variables: Mapping[str, str]
) -> list[str]:
    """Gives the command line up to and including the image. Further arguments go to /bin/sh."""
    unset = {spelling: "" for name in PROXY_VARIABLES for spelling in (name, name.upper())}
    mounts = read_only_mounts(toolchain.project)
    return [
        *(engine.program, "run", *ISOLATED, "--interactive", "--sig-proxy=false", "--log-driver=none"),
        *("--hostname=edgekiln", "--tmpfs=/tmp", "--shm-size=1g"),
        f"--label=edgekiln.project={toolchain.project}",
        *_identity(engine, image, scratch),
        *_resources(engine, toolchain),
        *(_mount(host, inside, "readonly") for inside, host in mounts.items()),
        _mount(str(scratch.resolve()), SCRATCH),
        *(f"--env={name}={value}" for name, value in {**unset, **variables}.items()),
        *(f"--workdir={PROJECT}", "--entrypoint=/bin/sh", image),
    ]


def _identity(engine: Engine, image: str, scratch: Path) -> list[str]:
    """The step must be able to enter scratch, and its outputs must belong to the caller."""
    own = f"{os.getuid()}:{os.getgid()}"
    owner = own if os.getuid() == 0 else _owner_of_mounts(engine, image, scratch) or own
    if owner.partition(":")[0] != str(os.getuid()):
        return [f"--user={owner}"]
    return [f"--user={own}", *(f"--group-add={group}" for group in sorted(set(os.getgroups())))]


def _owner_of_mounts(engine: Engine, image: str, scratch: Path) -> str | None:
    """UID:GID of the caller's files as a container sees them. Rootless engines and Docker Desktop show them as root's.

    Asking takes a container of its own, so the answer is kept for each user and engine.
    """
    addresses = [os.environ.get(name) for name in ("DOCKER_HOST", "DOCKER_CONTEXT", "CONTAINER_HOST")]
    key = repr([os.getuid(), engine.program, engine.version(), addresses])
    record = cache_folder("engines") / hashlib.sha256(key.encode()).hexdigest()[:16]
    if record.is_file() and (owner := record.read_text()):
        return owner
    mount = _mount(str(scratch.resolve()), SCRATCH, "readonly")
    answer = engine.ask("run", *ISOLATED, "--user=0:0", mount, "--entrypoint=stat", image, "-c", "%u:%g", SCRATCH)
    if answer.returncode or not re.fullmatch(r"\d+:\d+", owner := answer.stdout.strip()):
        return None
    record.write_text(owner)
    return owner


def _resources(engine: Engine, toolchain: Toolchain) -> list[str]:
    options = []
    if toolchain.gpu:
        options.append("--device=nvidia.com/gpu=all" if engine.is_podman() else "--gpus=all")
    if memory := os.environ.get("EDGEKILN_MEMORY"):
        options += [f"--memory={memory}", f"--memory-swap={memory}"]
    # A container is the engine's child, so it would not inherit the caller's `taskset`.
    if hasattr(os, "sched_getaffinity") and len(cores := os.sched_getaffinity(0)) < (os.cpu_count() or 0):
        options.append(f"--cpuset-cpus={','.join(map(str, sorted(cores)))}")
    return options


def _mount(host: str, inside: str, *flags: str) -> str:
    """--mount takes a CSV row, which unlike --volume can carry any path."""
    row = io.StringIO()
    csv.writer(row).writerow(["type=bind", f"source={host}", f"target={inside}", *flags])
    return f"--mount={row.getvalue().rstrip()}"
