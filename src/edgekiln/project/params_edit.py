"""Adds entries to the text of params.yaml, so that the user's layout and comments stay as they are."""

import re
from collections.abc import Sequence

from ruamel.yaml import YAML, nodes


def with_entry(text: str, section: str, lines: Sequence[str], comment: str = "") -> str:
    """Adds `lines`, not yet indented, at the end of a top-level section. `comment` heads a new section."""
    newline = "\r\n" if "\r\n" in text else "\n"
    text = text.replace("\r\n", "\n").rstrip("\n") + "\n"
    root = YAML(typ="safe", pure=True).compose(text)
    found = [index for index, (key, _) in enumerate(root.value) if key.value == section]
    if not found:
        heading = [f"# {comment}"] if comment else []
        edited = text + "\n".join(["", *heading, f"{section}:", *_indented(lines, 2), ""])
    elif isinstance(value := root.value[found[0]][1], nodes.MappingNode) and not value.flow_style:
        following = root.value[found[0] + 1 :]
        end = _end_of_block(text, following[0][0].start_mark.index if following else len(text))
        edited = text[:end] + "\n".join([*_indented(lines, value.value[0][0].start_mark.column), text[end:]])
    else:
        edited = _with_flow_section_opened(text, root.value[found[0]][0], value, lines)
    return edited.replace("\n", newline)


def _indented(lines: Sequence[str], columns: int) -> list[str]:
    return [" " * columns + line for line in lines]


def _end_of_block(text: str, next_key: int) -> int:
    """Before the blank lines and the unindented comments that lead up to the next section."""
    lines = text[:next_key].splitlines(keepends=True)
    while re.fullmatch(r"\s*|(#.*|\.\.\.)\n", lines[-1]):
        lines.pop()
    return len("".join(lines))


def _with_flow_section_opened(text: str, key: nodes.Node, value: nodes.Node, lines: Sequence[str]) -> str:
    """`section: {a: 1}`, `section: {}` and an empty `section:` become a block with one entry on each line."""
    pairs = value.value if isinstance(value, nodes.MappingNode) else []
    old = [
        f"{text[k.start_mark.index : k.end_mark.index]}: {text[v.start_mark.index : v.end_mark.index]}"
        for k, v in pairs
    ]
    colon = text.index(":", key.end_mark.index) + 1
    end = colon if value.value == "" else value.end_mark.index
    rest_of_line, _, following = text[end:].partition("\n")
    return "\n".join([text[:colon] + rest_of_line, *_indented([*old, *lines], 2), following])
