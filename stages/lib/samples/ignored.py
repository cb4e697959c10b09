"""The files that `plan` ignores: those that operating systems leave behind, and those that .dvcignore hides."""

from collections.abc import Iterable
from pathlib import Path

from stages.lib.declare.errors import UserError

_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


class Ignored:
    """DVC would neither share such a file nor see it change, so nothing may be built from one."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = {Path(path).parts for path in paths}

    def __contains__(self, path: Path) -> bool:
        return bool(self._paths) and any(path.parts[: depth + 1] in self._paths for depth in range(len(path.parts)))

    def refuse(self, path: Path) -> None:
        """Raises UserError if a file that the user has named is hidden."""
        if path in self:
            raise UserError(
                f"{path} is hidden by .dvcignore, so DVC would neither share it nor see it change. "
                "Remove the pattern that matches it, or name another file."
            )


NOTHING = Ignored()
