"""Each sample's part in the scores, so that two builds can later be scored again on the samples that they share.

The file names a sample only by hashes. `stages.verdict.paired` reads it, and says what each kind of column holds.
"""

import hashlib
import json
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from stages.lib.step.files import CALIBRATED_ON, FRAME, ORIENTATION, PAIRED, WHITE, files_of

FORMAT = 1
# Before the name of a figure of the user's own, which takes the place of the task's of that name.
OWN = "own "
Entry = Mapping[str, Any]


def content(entry: Entry) -> dict[str, Any]:
    """Of a planned sample: all that decides its score, and nothing that a new name would change."""
    kept = {key: value for key, value in entry.items() if key not in ("path", CALIBRATED_ON, ORIENTATION, WHITE)}
    return kept | ({PAIRED: {name: content(file) for name, file in entry[PAIRED].items()}} if PAIRED in entry else {})


class BySample:
    """The crops of one image count as one sample, since they are labelled together."""

    def __init__(self, label_key: str | None = None) -> None:
        self._label_key = label_key
        self._samples: list[list[Entry]] = []
        self._columns: dict[str, dict[str, Any]] = {}

    @property
    def place(self) -> int:
        """Of the sample that is being recorded."""
        return len(self._samples) - 1

    def begin(self, entry: Entry) -> None:
        if "region" in entry and self._samples and self._samples[-1][0]["path"] == entry["path"]:
            self._samples[-1].append(entry)
        else:
            self._samples.append([entry])

    def add(self, name: str, *figures: float, part: Hashable = None, kind: str = "ratio") -> None:
        """By default the score is the sum of the first figure over that of the second, averaged over the parts."""
        parts = self._columns.setdefault(name, {"kind": kind, "parts": {}})["parts"]
        parts.setdefault(part, []).append([self.place, *map(_short, figures)])

    def set(self, name: str, kind: str, parts: list[Any]) -> None:
        self._columns[name] = {"kind": kind, "parts": dict(enumerate(parts))}

    def write(self, path: Path, uses_labels: Mapping[str, bool]) -> str:
        """Writes the scores that `uses_labels` names, and gives the file's MD5, which is its name in DVC's cache."""
        own = {name.removeprefix(OWN): column for name, column in self._columns.items() if name.startswith(OWN)}
        columns = {
            name: {"kind": column["kind"], "labels": uses_labels[name], "parts": [*column["parts"].values()]}
            for name, column in (self._columns | own).items()
            if name in uses_labels
        }
        record = {"format": FORMAT, "samples": [*map(self._hashes, self._samples)], "scores": columns}
        path.write_bytes(text := json.dumps(record, separators=(",", ":"), allow_nan=False).encode())
        return hashlib.md5(text, usedforsecurity=False).hexdigest()

    def _hashes(self, crops: list[Entry]) -> list[str | None]:
        """Of what the model is shown, and of that with its labels if it has any."""
        shown = [[file.get(key) for key in ("sha256", FRAME, "region")] for each in crops for file in files_of(each)]
        return [_digest(shown), _digest([*map(content, crops)]) if self._label_key in crops[0] else None]


def _short(figure: float) -> float:
    return int(figure) if abs(figure) < 1e9 and figure == int(figure) else float(f"{figure:.7g}")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
