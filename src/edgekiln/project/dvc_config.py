"""The settings that a project needs in .dvc/config, which git shares with every clone."""

import io
from pathlib import Path

from configobj import ConfigObj, ConfigObjError

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.files import write_whole


def config_file(project: Path) -> Path | None:
    """None outside a DVC repository."""
    homes = (folder / ".dvc" for folder in (project, *project.parents))
    return next((home / "config" for home in homes if home.is_dir()), None)


def set_safe_defaults(project: Path, dry_run: bool = False) -> None:
    """No usage statistics, and a pull that checks each file's hash. What the file says already stays."""
    if (file := config_file(project)) is None:
        return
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
