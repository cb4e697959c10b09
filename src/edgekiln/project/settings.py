"""The settings that a project needs of git and DVC: in .gitignore, .dvcignore, .gitattributes and .dvc/config.

git must not ignore a file that a clone needs. A rule such as `lib/` or `*.json` may come from any .gitignore above the
project, or from the user's own excludes. The project's .gitignore overrides them all, so exceptions go there.
"""

import io
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path, PurePosixPath

from configobj import ConfigObj, ConfigObjError

from edgekiln import bundled
from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import content_of, write_whole
from edgekiln.programs import capture
from edgekiln.project.pipeline import read_pipeline
from edgekiln.records import data_records, dvc_folder
from edgekiln.run import written
from edgekiln.toolchain.spec import licensed_sdks

HEADING = "# edgekiln: a clone needs these, and another of git's rules would ignore them."
# Each is asked about as a name, and written as a pattern. So they cover what no build has made yet.
ALWAYS = (
    *("params.yaml", "dvc.yaml", "dvc.lock", "data.dvc", ".gitignore", ".gitattributes", ".dvcignore"),
    *(".dvc/config", ".dvc/.gitignore", "metrics/*.json", "metrics/devices/*/*.json", "plots/*/*.json"),
    *(f"{written.WATCH}/*.link", str(written.LIST), *written.FILES),
)
# The user keeps nothing of their own in these, so an exception for the folder can cover all of it.
WHOLLY_NEEDED = ("stages", ".edgekiln")
IGNORE_FILES = (".gitignore", ".dvcignore", ".gitattributes")


def keep_in_git(project: Path, paths: Iterable[str]) -> None:
    """Afterwards `git add .` takes these files and those of ALWAYS, but nothing else of the user's that it did not."""
    needed = [*ALWAYS, *(path for path in paths if not path.startswith("../"))]
    file, tried = project / ".gitignore", set[str]()
    before, hidden = content_of(file), _ignored(project, needed, "--no-index")
    if not (at_first := hidden):
        return
    while hidden:
        lineage = {path: [*(f"{each}/" for each in PurePosixPath(path).parents[-2::-1]), path] for path in hidden}
        ignored = set(_ignored(project, {each for line in lineage.values() for each in line} - tried, "--no-index"))
        # git does not look into an ignored folder, so the outermost comes first.
        outermost = {next((each for each in line if each in ignored), "") for line in lineage.values()} - {""}
        if not outermost:
            break
        tried |= outermost
        _append(file, [line for path in sorted(outermost) for line in _exception(path)])
        hidden = _ignored(project, needed, "--no-index")
    if hidden != at_first:
        say(f"git would have ignored {min(tried)}, which a clone needs, so .gitignore now makes an exception.")
    elif before is None:
        file.unlink(missing_ok=True)
    else:
        write_whole(file, before)
    # The rule is in a deeper .gitignore, or it hides the project's whole folder.
    if hidden := _ignored(project, hidden):
        say(f"warning: {describe(project, hidden)} Change that rule.")


def pipeline_files(project: Path) -> list[str]:
    """The project's pipeline, and its records of data/."""
    found = [*(project / ".edgekiln").glob("*.*"), *data_records(project)]
    own = (path for path in read_pipeline(project) if (project / path).exists())
    return [*own, *(path.relative_to(project).as_posix() for path in found)]


def ignored_files(project: Path) -> list[str]:
    """Those that are there, that a clone needs, and that git neither has nor would add."""
    present = (path.relative_to(project).as_posix() for pattern in ALWAYS for path in project.glob(pattern))
    return _ignored(project, {*present, *pipeline_files(project)})


def describe(project: Path, hidden: list[str]) -> str:
    rule = capture(["git", "check-ignore", "--verbose", "--", hidden[0]], cwd=project).stdout.partition("\t")[0]
    more = f" and {len(hidden) - 1} more files" if hidden[1:] else ""
    return f"git ignores {hidden[0]}{more}, which a clone needs, because of {rule}."


def _exception(path: str) -> list[str]:
    if path.endswith("/") and path.partition("/")[0] not in WHOLLY_NEEDED:
        return [f"!/{path}", f"/{path}*"]
    return [f"!/{path}"]


def _ignored(project: Path, paths: Iterable[str], *options: str) -> list[str]:
    """Empty outside a git repository. git refuses to be asked about a path that goes through a link."""

    def is_direct(path: str) -> bool:
        folders = accumulate(path.split("/")[:-1], Path.joinpath, initial=project)
        return not any(folder.is_symlink() for folder in folders if folder != project)

    asked = "".join(f"{path}\0" for path in sorted(filter(is_direct, paths)))
    answer = capture(["git", "check-ignore", "-z", "--stdin", *options], cwd=project, text=asked)
    return answer.stdout.split("\0")[:-1]


def _append(file: Path, lines: list[str]) -> None:
    old = content_of(file) or b""
    heading = [] if HEADING.encode() in old else [HEADING]
    gap = b"\n" if old and not old.endswith(b"\n") else b""
    write_whole(file, old + gap + "".join(f"{line}\n" for line in (*heading, *lines)).encode())


def needed_lines(name: str) -> list[str]:
    """A licensed SDK's wheel is ignored by its name too, wherever the user has put it."""
    lines = bundled.template(name.removeprefix(".")).splitlines()
    if name != ".gitattributes":
        sdks = licensed_sdks(bundled.pipeline_root()).values()
        lines += sorted({f"{sdk.wheel.partition('-')[0]}*.whl" for sdk in sdks})
    return lines


def with_missing_lines(project: Path) -> dict[str, bytes]:
    """The new content of each of those files that lacks a line."""
    changed = {}
    for name in IGNORE_FILES:
        old = (project / name).read_bytes() if (project / name).is_file() else b""
        present = {line.strip() for line in old.splitlines()}
        missing = [line for line in map(str.encode, needed_lines(name)) if line not in present]
        if any(not line.startswith(b"#") for line in missing):
            gap = b"\n" if old and not old.endswith(b"\n") else b""
            changed[name] = old + gap + b"".join(line + b"\n" for line in missing)
    return changed


def set_safe_defaults(project: Path, dry_run: bool = False) -> None:
    """No usage statistics, and a pull that checks each file's hash. What the file says already stays."""
    if (home := dvc_folder(project)) is None:
        return
    file = home / "config"
    try:
        config = ConfigObj(str(file), encoding="utf-8", interpolation=False)
    except ConfigObjError as error:
        raise UserError(f"{file} cannot be read: {error}") from None
    config.indent_type, config.filename = config.indent_type or "    ", None
    wanted = {"core": ("analytics", "false")} | {
        name: ("verify", "true")
        for name in config.sections
        # DVC has no such setting for HDFS.
        if name.startswith("remote ") and not config[name].get("url", "hdfs:").startswith("hdfs:")
    }
    if missing := {name: (key, value) for name, (key, value) in wanted.items() if key not in config.get(name, {})}:
        was_empty = not config.sections
        for name, (key, value) in missing.items():
            config.setdefault(name, {})[key] = value
        config.write(content := io.BytesIO())
        if not dry_run:
            write_whole(file, content.getvalue())
        if not was_empty:
            settings = (f"{key} = {value} for {name}" for name, (key, value) in missing.items())
            say(f".dvc/config gets {', '.join(settings)}.")
