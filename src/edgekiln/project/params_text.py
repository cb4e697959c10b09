"""Edits params.yaml as text, so that the user's layout and comments stay."""

import codecs
import json
import re
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from ruamel.yaml import YAML, nodes

from edgekiln.errors import UserError
from edgekiln.records import read_yaml

Key = tuple[str, ...]
# Words that YAML 1.1, which some editors and tools still read, takes for something other than text.
RESERVED = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


def flow(value: Any) -> str:
    """A value as one line of YAML."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value) and value.lower() not in RESERVED:
        return value
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e9:
        return str(int(value))
    text = json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)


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


def changed(content: Any, key: Key, value: Any) -> Any:
    """A copy with this value at `key`. What an alias shares with it stays as it is."""
    mapping = content if isinstance(content, dict) else {}
    return mapping | {key[0]: changed(mapping.get(key[0]), key[1:], value)} if key else value


def with_values(content: bytes, edits: Mapping[Key, Any]) -> bytes:
    """The file with these values. Raises UserError if that would change anything else."""
    for key, value in edits.items():
        if not (before := read_yaml(content)):
            raise UserError(f"params.yaml cannot be read now. Mend it, and set {'.'.join(key)} to {flow(value)}.")
        wanted, mark = changed(before, key, value), codecs.BOM_UTF8 * content.startswith(codecs.BOM_UTF8)
        text, newline = content.decode("utf-8-sig").replace("\r\n", "\n"), "\r\n" if b"\r\n" in content else "\n"
        content = mark + _with_value(text, key, wanted).replace("\n", newline).encode()
        if read_yaml(content) != wanted:
            raise UserError(
                f"params.yaml: {'.'.join(key)} cannot be set without changing something else, as when other entries "
                "share it through an anchor. Write that entry out in full, or set the key by hand."
            )
    return content


def _with_value(text: str, key: Key, wanted: Any) -> str:
    """It follows `key` for as long as the text spells it out, and writes the rest on one line."""
    mapping = YAML(typ="safe", pure=True).compose(text)
    for depth, part in enumerate(key, 1):
        value = flow(reduce(dict.__getitem__, key[:depth], wanted))
        if (pair := next((pair for pair in mapping.value if pair[0].value == part), None)) is None:
            break
        if depth == len(key) or _is_alias(*pair) or not isinstance(pair[1], nodes.MappingNode):
            return f"{text[: pair[0].end_mark.index]}: {value}{text[_end_of_pair(text, *pair) :]}"
        mapping = pair[1]
    entry = f"{flow(part)}: {value}"
    if mapping.flow_style:
        end = _end_of_pair(text, *mapping.value[-1]) if mapping.value else mapping.end_mark.index - 1
        return f"{text[:end]}{', ' * bool(mapping.value)}{entry}{text[end:]}"
    end = f"{text}\n".index("\n", _end_of_pair(text, *mapping.value[-1]) - 1)
    return f"{text[:end]}\n{' ' * mapping.value[0][0].start_mark.column}{entry}{text[end:]}"


def _is_alias(key: nodes.Node, value: nodes.Node) -> bool:
    """An alias is composed as the node that it names, which comes earlier."""
    return bool(value.start_mark.index < key.start_mark.index)


def _end_of_pair(text: str, key: nodes.Node, value: nodes.Node) -> int:
    """The library counts the comments after a block as a part of it."""
    if _is_alias(key, value) or (isinstance(value, nodes.ScalarNode) and not value.value and not value.style):
        short = re.compile(r"\s*:(\s*\*[^\s,\]}]+)?").match(text, key.end_mark.index)
        return short.end() if short else int(key.end_mark.index)
    if not isinstance(value, nodes.CollectionNode) or value.flow_style:
        return int(value.end_mark.index)
    last = value.value[-1]
    return _end_of_pair(text, *last) if isinstance(value, nodes.MappingNode) else _end_of_pair(text, key, last)
