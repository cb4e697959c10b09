"""edgekiln toolchain list|build|push|pull|save|load|lock|pin"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from edgekiln.console import print_table, say
from edgekiln.environment import core_count
from edgekiln.errors import UserError
from edgekiln.progress import status_line
from edgekiln.project.root import find_project
from edgekiln.run.configure import read_config
from edgekiln.toolchain import image, local, sdk
from edgekiln.toolchain.engine import content_pin, current_engine, required_engine
from edgekiln.toolchain.spec import Toolchain, toolchain_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        action.set_defaults(action=name)
        return action

    add("list", "show each toolchain's tag, and whether it is built")
    build = add("build", "build now what would be built on first use")
    push = add("push", "send images to a registry, building them first if need be")
    pull = add("pull", "fetch images from a registry")
    save = add("save", "write images to a file, building them first if need be")
    save.add_argument("file", metavar="FILE", type=Path)
    add("load", "read images from a file").add_argument("file", metavar="FILE", type=Path)
    add("lock", "lock a toolchain to your own copy of its SDK").add_argument("wheel", metavar="WHEEL", type=Path)
    add("pin", "print the setting that pins an SDK's ready-made image").add_argument("image", metavar="IMAGE")
    for action in (build, push, pull, save):
        action.add_argument("names", metavar="NAME", nargs="*", help="default: those that params.yaml uses")
    for action in (push, pull):
        action.add_argument("--registry", metavar="HOST/PATH", help="default: EDGEKILN_REGISTRY")


def run(args: argparse.Namespace) -> int:
    if args.action == "load":
        image.load(required_engine("`toolchain load`"), args.file)
        return 0
    if args.action == "pin":
        pin = content_pin(required_engine("`toolchain pin`"), args.image)
        print(f'    sdk: {{image: "{pin}"}}')
        return 0
    project = find_project()
    if args.action == "list":
        _list(project)
    elif args.action == "lock":
        sdk.lock(project, args.wheel)
    elif args.action == "build":
        return _build(_chosen(project, args.names))
    else:
        _share(args, _shareable(_chosen(project, args.names), named=bool(args.names)))
    return 0


def _chosen(project: Path, names: list[str]) -> list[Toolchain]:
    used = read_config(project).toolchains()
    if not names:
        return used
    return [one for name in names for one in [t for t in used if t.name == name] or [Toolchain.named(project, name)]]


def _list(project: Path) -> None:
    engine, used = current_engine(), read_config(project).toolchains()
    idle = [Toolchain.named(project, name) for name in toolchain_names(project) if all(t.name != name for t in used)]
    rows = [("NAME", "TAG", "USED", engine.program.upper() if engine else "LOCAL")]
    for toolchain in used + idle:
        base = engine.base_of(toolchain.tag) if engine else "" if local.is_ready(toolchain) else None
        state = "not built" if base is None else f"built on {base}" if base else "built"
        rows.append((toolchain.name, toolchain.tag, "yes" if toolchain in used else "no", state))
    print_table(rows)


def _build(toolchains: list[Toolchain]) -> int:
    """Side by side, since each mostly takes one core. A toolchain that cannot be built does not stop the others."""
    engine = current_engine()

    def build(toolchain: Toolchain) -> str | None:
        try:
            if toolchain.is_licensed and toolchain.sdk is None:
                raise UserError("it is built around a target's `sdk`, and no target in params.yaml uses it.")
            sdk.check(toolchain)
            if engine is None:
                return f"{toolchain.name}: {local.ensure_environment(toolchain)}"
            image.ensure_image(engine, toolchain)
            return f"{toolchain.name}: {toolchain.tag}"
        except UserError as error:
            say(f"error: {toolchain.name}: {error}")
            return None

    with status_line("building the toolchains"), ThreadPoolExecutor(core_count() + 1) as pool:
        built = list(pool.map(build, toolchains))
    for line in filter(None, built):
        print(line)
    return int(None in built)


def _shareable(toolchains: list[Toolchain], named: bool) -> list[Toolchain]:
    for toolchain in toolchains:
        if toolchain.is_licensed:
            reason = f"{toolchain.name} holds an SDK that is licensed to one user, so its image is not shared."
            if named:
                raise UserError(f"{reason} Build it on each machine, from that user's own download.")
            say(f"Skipped: {reason}")
    return [toolchain for toolchain in toolchains if not toolchain.is_licensed]


def _share(args: argparse.Namespace, toolchains: list[Toolchain]) -> None:
    registry = getattr(args, "registry", None) or os.environ.get("EDGEKILN_REGISTRY", "")
    if args.action != "save" and not registry:
        raise UserError("name a registry with --registry HOST/PATH, or set EDGEKILN_REGISTRY.")
    if args.action == "save" and not args.file.parent.is_dir():
        raise UserError(f"there is no folder {args.file.parent} to save into.")
    engine = required_engine(f"`toolchain {args.action}`")
    for toolchain in toolchains:
        if args.action == "pull":
            image.pull(engine, toolchain, registry)
            continue
        image.ensure_image(engine, toolchain)
        if args.action == "push":
            image.push(engine, toolchain, registry)
    if args.action == "save":
        image.save(engine, toolchains, args.file)
