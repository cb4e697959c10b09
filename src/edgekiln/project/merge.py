"""Merges a new pipeline into a project's, against the originals that the project was given."""

import difflib
import re
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from edgekiln.project import dvc_yaml
from edgekiln.project.moves import Moves
from edgekiln.project.pipeline import Files

# Merging two locks line by line would give versions that were never resolved together.
LOCK = re.compile(r"docker/[^/]+/(requirements[^/]*\.txt|conda\.lock|[^/]+\.in)")
SIDES = {"mine": "--ours", "new": "--theirs"}
UNMERGED = ".edgekiln/unmerged"


@dataclass
class Merge:
    """`prefer` settles conflicts: `mine`, `new`, or `mark` for git's markers in the file."""

    moves: Moves
    prefer: str | None = None
    files: Files = field(default_factory=dict)
    """The pipeline afterwards."""
    notes: dict[str, str] = field(default_factory=dict)
    """What happened to each file that the user edited, added or deleted, by its path before."""
    conflicts: dict[str, str] = field(default_factory=dict)
    """What could not be merged, by the path that needs the user's attention."""
    patches: Files = field(default_factory=dict)
    """Edits to files that the pipeline no longer has, by the path to save each under."""


def merge_pipeline(original: Files, mine: Files, new: Files, prefer: str | None = None) -> Merge:
    own = [path for path in mine if path not in original and path not in new]
    merge = Merge(Moves(original, new, own), prefer, dict(new))
    moved = merge.moves.files
    # A file that is at its new path already, after an upgrade that was interrupted, is merged against its old self.
    original = original | {moved[path]: original[path] for path in moved if moved[path] in mine and path in original}

    def updated(path: str, content: bytes) -> bytes:
        return merge.moves.migrated(content) if path.endswith(".py") and original != new else content

    edited = [
        path for path in mine if not _same(mine[path], original.get(path)) and not _same(mine[path], new.get(path))
    ]
    # A file that moves is merged last, so that it meets an edited file that is at its destination already.
    for path in sorted(edited, key=lambda path: path in moved):
        to = moved.get(path, path)
        if path in own:
            merge.files[to], note = updated(path, mine[path]), "kept: it is your own file"
        elif to not in new:
            note = _merge_removed(merge, path, original[path], mine[path])
        else:
            note = _merge_file(merge, to, updated(path, original.get(path, b"")), updated(path, mine[path]))
        merge.notes[path] = note if to == path else f"moved to {to}; {note}"
    for path in edited:
        _check_imports(merge, path, moved.get(path, path), new)
    merge.notes |= {path: "restored" for path in original if path in new and path not in mine}
    return merge


def _merge_file(merge: Merge, path: str, original: bytes, mine: bytes) -> str:
    new, prefer = merge.files[path], merge.prefer
    if new == original:
        merge.files[path] = mine
        return "kept, with your edits"
    if LOCK.fullmatch(path):
        merge.files[path] = new if prefer == "new" else mine
        return "replaced" if prefer == "new" else "kept: it is your own lock (--conflicts new replaces it)"

    sides = (_with_line_feeds(mine), original, new)
    merged, is_clean = _git_merge(*sides)
    if not is_clean and path == "dvc.yaml" and (by_key := dvc_yaml.merged_by_key(original, mine, new)):
        merged, is_clean = by_key, True
    if not is_clean and prefer in SIDES:
        merge.files[path] = _git_merge(*sides, SIDES[prefer])[0] or (mine if prefer == "mine" else new)
        return f"merged, taking {'your' if prefer == 'mine' else 'the new'} side of each conflict"
    merge.files[path] = merged or mine
    if is_clean:
        return "merged with your edits"
    hunks = re.findall(rb"^<{7} yours$.*?^>{7} new$", merged, re.MULTILINE | re.DOTALL)
    merge.conflicts[path] = b"\n".join(hunks).decode(errors="replace") or "(not a text file)"
    return "it has conflicts"


def _merge_removed(merge: Merge, path: str, original: bytes, mine: bytes) -> str:
    """Nothing would import a file that stayed under stages/, so the edit would silently stop working."""
    if merge.prefer == "new":
        return "removed, with your edits"
    if not path.startswith("stages/"):
        merge.files[path] = mine
        return "kept, with your edits, though the pipeline has dropped it"
    before, after = original.splitlines(True), _with_line_feeds(mine).splitlines(True)
    patch = b"".join(
        difflib.diff_bytes(difflib.unified_diff, before, after, f"a/{path}".encode(), f"b/{path}".encode())
    )
    saved = f"{UNMERGED}/{path}.patch"
    merge.patches[saved] = patch
    if merge.prefer != "mine":
        about = "The new pipeline has no file like this one, so make this edit again where its code went:"
        merge.conflicts[saved if merge.prefer else path] = f"{about}\n{patch.decode(errors='replace').rstrip()}"
    return f"removed; your edit is not applied, and is saved as {saved}"


def _check_imports(merge: Merge, path: str, to: str, new: Files) -> None:
    if not to.endswith(".py") or to not in merge.files or to in merge.conflicts:
        return
    if not (broken := merge.moves.broken_imports(merge.files[to], merge.files)):
        return
    problem = f"imports what the new pipeline does not have: {', '.join(broken)}"
    if merge.prefer == "new" and to in new:
        merge.files[to], merge.notes[path] = new[to], f"replaced by {to}, since your edit {problem}"
    elif merge.prefer in SIDES:
        merge.notes[path] += f", but it {problem}"
    else:
        merge.conflicts[to] = f"Your code {problem}."


def _same(mine: bytes, other: bytes | None) -> bool:
    return other in (mine, _with_line_feeds(mine))


def _with_line_feeds(content: bytes) -> bytes:
    return content.replace(b"\r\n", b"\n")


def _git_merge(mine: bytes, original: bytes, new: bytes, *options: str) -> tuple[bytes, bool]:
    sides = {"yours": mine, "original": original, "new": new}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in sides.items():
            Path(folder, name).write_bytes(content)
        done = subprocess.run(["git", "merge-file", "--stdout", *options, *sides], cwd=folder, capture_output=True)
    return done.stdout, done.returncode == 0
