"""Carries the user's comments in dvc.yaml over to a rewritten one.

A YAML library files a comment under the value before it, so it would vanish with a stage that is replaced.
"""

import re
from bisect import bisect_right

from ruamel.yaml import YAML

Entry = tuple[str, ...]
"""A key at the top level, or `stages` and the name of a stage."""
Comments = dict[Entry, list[str]]


def split_comments(text: str, shipped: str) -> tuple[str, Comments]:
    """The text without the user's comments that head an entry, and all of the user's comments by their entry.

    `shipped` holds the comments that are not the user's.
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
