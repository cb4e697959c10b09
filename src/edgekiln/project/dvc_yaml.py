"""Reads and edits a project's dvc.yaml, which may hold stages of the user's own beside the pipeline's."""

import io
import json
import re
from bisect import bisect_right
from collections.abc import Container
from pathlib import PurePosixPath
from typing import Any

from ruamel.yaml import YAML, YAMLError

from edgekiln.errors import UserError
from edgekiln.packed import ARCHIVE
from edgekiln.records import is_our_command

Entry = tuple[str, ...]
"""A key at the top level, or `stages` and the name of a stage."""
Comments = dict[Entry, list[str]]


def parse(text: bytes) -> dict[str, Any]:
    try:
        document = dict(YAML(typ="safe").load(text))
        return document | {"stages": dict(document["stages"])}
    except (YAMLError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"dvc.yaml cannot be read: {error}") from None


def is_ours(definition: dict[str, Any]) -> bool:
    """False for a stage that the user has added."""
    return is_our_command(definition.get("do", definition).get("cmd"))


def only_ours(text: bytes, names: Container[str] | None = None) -> bytes:
    """For a copy that links to data/, through which a stage of the user's could write into the project."""
    document = parse(text)
    ours = {
        name: stage for name, stage in document["stages"].items() if is_ours(stage) and (names is None or name in names)
    }
    # Only `vars` that are written out come along. Those from a file serve the user's own stages.
    variables = [entry for entry in document.get("vars") or [] if isinstance(entry, dict)]
    return json.dumps({"vars": variables, "stages": ours}, default=str).encode()


def packed_templates(code: dict[str, bytes]) -> dict[str, str]:
    """`dvc plots` reads its templates itself, so a packed project has a copy of each: its path in stages/ -> there."""
    named = dict.fromkeys(re.findall(r"template: (stages/[\w./-]+)", code["dvc.yaml"].decode(errors="replace")))
    return {path: f".edgekiln/{PurePosixPath(path).name}" for path in named if path in code}


def for_packed_code(text: bytes, templates: dict[str, str]) -> bytes:
    return _with_paths(text, ("stages", ARCHIVE), templates)


def for_own_code(text: bytes, templates: dict[str, str]) -> bytes:
    return _with_paths(text, (ARCHIVE, "stages"), {copy: path for path, copy in templates.items()})


def _with_paths(content: bytes, code: tuple[str, str], templates: dict[str, str]) -> bytes:
    """Replaces the paths in the text, so that the user's layout and comments stay."""
    text, (old, new) = content.decode(errors="surrogateescape"), code
    parse(content)
    deps = _entry(_entry(_entry(YAML(typ="safe", pure=True).compose(text), "stages"), "configure"), "deps")
    paths = (
        {node.value: node for node in deps.value if isinstance(node.value, str)}
        if deps and deps.id == "sequence"
        else {}
    )
    if node := paths.get(old):
        text = text[: node.start_mark.index] + new + text[node.end_mark.index :]
    elif new not in paths:
        raise UserError(f"dvc.yaml: the stage `configure` must list {old} in its `deps`. Put it back.")
    for before, after in templates.items():
        text = text.replace(before, after)
    return text.encode(errors="surrogateescape")


def _entry(mapping: Any, key: str) -> Any:
    pairs = mapping.value if mapping is not None and mapping.id == "mapping" else []
    return next((value for name, value in pairs if name.value == key), None)


def merged_by_key(original: bytes, mine: bytes, new: bytes) -> bytes | None:
    """The new file with the user's stages, `vars` and other keys. None if both sides changed one of them."""
    try:
        base, yours, theirs = map(parse, (original, mine, new))
    except UserError:
        return None
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    text, comments = split_comments(mine.decode(), (original + new).decode())
    merged, source = yaml.load(new), yaml.load(text)
    sides = base, yours, theirs
    if not _merge_keys(merged["stages"], source["stages"], *(side.pop("stages") for side in sides)):
        return None
    known, own_vars, new_vars = (side.pop("vars", None) or [] for side in sides)
    # After an upgrade that was interrupted, the user's file has the new ones too.
    if added := [entry for entry in own_vars if entry not in (*known, *new_vars)]:
        merged["vars"] = [*merged.get("vars", []), *added]
    if not _merge_keys(merged, source, *sides):
        return None
    yaml.dump(merged, dumped := io.StringIO())
    return with_comments(dumped.getvalue(), comments).encode()


def with_generated_stages(original: bytes, mine: bytes) -> bytes:
    """The original file, as if it had come with the stages that were generated for the user's own targets."""
    document = parse(original)
    generated = {name: stage for name, stage in parse(mine)["stages"].items() if is_ours(stage)}
    comments = b"".join(re.findall(rb"^ *#.*\n", original, re.MULTILINE))
    return comments + json.dumps(document | {"stages": generated | document["stages"]}).encode()


def _merge_keys(merged: Any, source: Any, base: dict[str, Any], yours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    for key in {**base, **yours}:
        if yours.get(key) in (base.get(key), theirs.get(key)):
            continue
        if theirs.get(key) != base.get(key):
            return False
        if key in yours:
            merged[key] = source[key]
        else:
            del merged[key]
    return True


def split_comments(text: str, shipped: str) -> tuple[str, Comments]:
    """The text without the user's comments that head an entry, and all of the user's comments by their entry.

    `shipped` holds the comments that are not the user's. A YAML library files a comment under the value before it, so
    it would vanish with a stage that is replaced.
    """
    lines, places, kept = text.splitlines(), _places(text), []
    starts, ours = sorted(places), set(map(str.strip, shipped.splitlines()))
    comments: Comments = {}
    for number, line in enumerate(lines):
        if line.strip() not in ours and (comment := re.search(r"(?:^|\s)(#.*)", line)):
            index = bisect_right(starts, number)
            following = starts[index] if index < len(starts) else None
            is_heading = (
                following is not None
                and all(not each.strip() or each.lstrip().startswith("#") for each in lines[number:following])
                and comment.start(1) <= _indent(lines[following])
            )
            owner = starts[index] if is_heading else starts[max(index - 1, 0)]
            comments.setdefault(places[owner], []).append(comment[1])
            if is_heading:
                continue
        kept.append(f"{line}\n")
    return "".join(kept), comments


def with_comments(text: str, comments: Comments) -> str:
    """Puts each comment that its entry no longer has above that entry."""
    lines, places = text.splitlines(), _places(text)
    starts = sorted(places)
    for start, end in reversed(list(zip(starts, [*starts[1:], len(lines)], strict=True))):
        body = "\n".join(lines[start:end])
        lost = [
            comment
            for comment in comments.get(places[start], [])
            if not re.search(f"{re.escape(comment)}$", body, re.MULTILINE)
        ]
        lines[start:start] = [" " * _indent(lines[start]) + comment for comment in lost]
    return "".join(f"{line}\n" for line in lines)


def _places(text: str) -> dict[int, Entry]:
    """The line on which each entry starts."""
    places: dict[int, Entry] = {}
    for key, value in YAML(typ="safe", pure=True).compose(text).value:
        places.setdefault(key.start_mark.line, (key.value,))
        for name, _ in value.value if key.value == "stages" and value.id == "mapping" else ():
            places.setdefault(name.start_mark.line, (key.value, name.value))
    return places


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
