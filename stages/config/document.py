"""params.yaml as DVC reads it (YAML 1.2), with the line of every key."""

import codecs
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from stages.lib.declare.errors import UserError
from stages.lib.declare.settings import Key
from stages.lib.step.files import read_text

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000

_TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep, which no setting needs."
_TEXT_TAGS = ("tag:yaml.org,2002:str", "tag:yaml.org,2002:merge")


@dataclass(frozen=True)
class Document:
    path: Path
    content: Any
    lines: dict[Key, int]

    @classmethod
    def read(cls, path: Path) -> "Document":
        if not path.is_file():
            raise UserError(f"there is no {path} here. Go to the project's root, or make one with `edgekiln init`.")
        text = read_text(path, MAX_BYTES)
        if path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise UserError(f"{path} is in UTF-16, which DVC cannot read. Save it as UTF-8.")
        yaml = YAML(typ="safe", pure=True)
        try:
            _check_depth(path, text)
            lines = _key_lines(path, root := yaml.compose(text))
            return cls(path, root and yaml.constructor.construct_document(root), lines)
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            hint = " YAML is indented with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
            if (position := text.find("\xa0")) >= 0:
                line = text.count("\n", 0, position) + 1
                hint += f" Line {line} holds a no-break space, as text from a web page may: type a plain one."
            raise UserError(f"{path}:{mark.line + 1}: this is not valid YAML: {error.problem}.{hint}") from None
        # The parser lets these through for a date, number or directive that is out of range.
        except (YAMLError, ValueError, TypeError, KeyError, IndexError, AssertionError, OverflowError) as error:
            raise UserError(f"{path}: this is not valid YAML: {str(error).splitlines()[0]}.") from None

    def locate(self, key: Key) -> str:
        """'params.yaml:12: quantize.small.method', with the line of the nearest key that the file has."""
        line = next((self.lines[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.lines), 1)
        dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")
        return f"{self.path}:{line}: {dotted}" if key else f"{self.path}:{line}"


def _check_depth(path: Path, text: str) -> None:
    """On the stream of events, since building the tree recurses."""
    depth = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        depth += isinstance(event, events.CollectionStartEvent) - isinstance(event, events.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise UserError(f"{path}:{event.start_mark.line + 1}: {_TOO_DEEP}")


def _key_lines(path: Path, root: nodes.Node | None) -> dict[Key, int]:
    """Walks the tree with its aliases expanded, and so also bounds what they expand to."""
    lines: dict[Key, int] = {}
    pending: list[tuple[Key, nodes.Node | None]] = [((), root)]
    while pending:
        key, node = pending.pop()
        if len(lines) > MAX_VALUES:
            raise UserError(f"{path} expands to more than {MAX_VALUES:,} values. Use fewer aliases or shorter lists.")
        if len(key) > MAX_DEPTH:
            raise UserError(f"{path}:{lines[key]}: {_TOO_DEEP}")
        if isinstance(node, nodes.SequenceNode):
            for index, item in enumerate(node.value):
                lines[(*key, index)] = item.start_mark.line + 1
                pending.append(((*key, index), item))
        elif isinstance(node, nodes.MappingNode):
            for name, item in node.value:
                line = name.start_mark.line + 1
                if not isinstance(name, nodes.ScalarNode):
                    raise UserError(f"{path}:{line}: a key must be a plain name, not a list or a mapping.")
                # DVC passes over a key that is not text, so its stages would never run.
                if name.tag not in _TEXT_TAGS:
                    raise UserError(f"{path}:{line}: YAML does not read the key {name.value} as text. Quote it.")
                child = (*key, name.value)
                if child in lines:
                    raise UserError(f"{path}:{line}: {name.value!r} is already set on line {lines[child]}. Keep one.")
                lines[child] = line
                pending.append((child, item))
    return lines
