"""The container that a step runs in. It has no network and no credentials, and can write only to scratch.

It sees the folders that stages read, and what their links point to. The project's root is never mounted, since .git,
.env and .dvc/config.local hold credentials.
"""

import csv
import hashlib
import io
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from edgekiln.errors import UserError
from edgekiln.files import SCRATCH_ROOT, cache_folder, overlap
from edgekiln.packed import code_root
from edgekiln.toolchain.engine import PLATFORM, Engine
from edgekiln.toolchain.spec import Toolchain

SCRATCH = "/scratch"
ISOLATED = (
    *("--rm", "--pull=never", f"--platform={PLATFORM}", "--network=none", "--read-only"),
    *("--cap-drop=ALL", "--security-opt=no-new-privileges", "--security-opt=label=disable"),
)

# Docker copies these from its client's settings into every container that leaves them unset, passwords and all.
PROXY_VARIABLES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
PROJECT = "/project"
READ_FOLDERS = ("docker", "data", "build", "artifacts", "metrics")
PRIVATE = (".git", ".env", ".dvc/config", ".dvc/config.local")
MAX_MOUNTS = 100

_CACHE_OBJECT = re.compile(r"(.*/files/md5)/[0-9a-f]{2}/[0-9a-f]{30}")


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


def read_only_mounts(project: Path) -> dict[str, str]:
    """Gives the path on the host for each path in the container."""
    sources = {"stages": code_root(project) / "stages"} | {name: project / name for name in READ_FOLDERS}
    folders = {f"{PROJECT}/{name}": str(folder.resolve()) for name, folder in sources.items() if folder.is_dir()}
    targets: dict[str, str] = {}
    pending = list(folders.items())
    while pending:
        for inside, host in _link_targets(*pending.pop()):
            if inside not in targets and not _within(inside, folders) and Path(host).exists():
                targets[inside] = os.path.realpath(host)
                if Path(host).is_dir() and not host.endswith("/files/md5"):
                    folders[inside] = targets[inside]
                    pending.append((inside, targets[inside]))
    if len(targets) > MAX_MOUNTS:
        targets = _by_folder(targets)
    mounts = folders | targets
    _check(project, mounts)
    return {inside: host for inside, host in mounts.items() if not _within(inside, mounts)}


def _link_targets(inside: str, host: str) -> Iterator[tuple[str, str]]:
    """Where each link under a folder leads, as the container will resolve it and as the host does."""
    try:
        entries = list(os.scandir(host))
    except OSError:
        # Another stage is replacing this folder, or it cannot be read. Either way this stage does not use it.
        return
    for entry in entries:
        if entry.is_symlink():
            try:
                text = os.readlink(entry.path)  # noqa: PTH115 (a Path for each of 50,000 links is slow)
            except OSError:
                continue
            if cache := _CACHE_OBJECT.fullmatch(text):
                text = cache[1]
            yield posixpath.normpath(posixpath.join(inside, text)), posixpath.join(host, text)
        elif entry.is_dir() and entry.name != SCRATCH_ROOT.name:
            yield from _link_targets(f"{inside}/{entry.name}", entry.path)


def _within(path: str, folders: dict[str, str]) -> bool:
    while path := path.rpartition("/")[0]:
        if path in folders:
            return True
    return False


def _by_folder(targets: dict[str, str]) -> dict[str, str]:
    """Engines cannot mount files by the thousand, so linked files are reached through their folders."""
    grouped = {}
    for inside, host in targets.items():
        whole = posixpath.basename(inside) == posixpath.basename(host) and not Path(host).is_dir()
        grouped.update({posixpath.dirname(inside): posixpath.dirname(host)} if whole else {inside: host})
    return grouped


def _check(project: Path, mounts: dict[str, str]) -> None:
    private = [project.resolve() / name for name in PRIVATE]
    for host in map(Path, mounts.values()):
        if Path.home().resolve().is_relative_to(host) or any(overlap(path, host) for path in private):
            raise UserError(
                f"a link in the project would put {host} into the container, and it may hold credentials. "
                "Move the linked files to a folder of their own, or copy them into data/."
            )
    if len(mounts) > 20 * MAX_MOUNTS:
        raise UserError(
            f"links in the project lead to {len(mounts):,} places outside it, which is too many to mount. "
            "Run `dvc add data`, which takes the files into DVC's cache."
        )
