"""Writes entries into the text of params.yaml, marking what was guessed. The user's layout and comments stay."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ruamel.yaml import YAML, nodes

from edgekiln.console import print_table, say

# Words that YAML 1.1, which some editors and tools still read, takes for something other than text.
RESERVED = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
TRIALS_SHOWN = 12


def model_lines(name: str, settings: Mapping[str, str], facts: dict[str, Any]) -> list[str]:
    """The model's entry under `models`, not indented. `settings` holds the paths of its files."""
    subfolders, note, paths = facts["guess"]["subfolders"], facts["guess"]["notes"].get("images"), []
    for key, path in settings.items():
        if subfolders and key in ("images", "holdout"):
            folders = {each: f"{path}/{subfolder}" for each, subfolder in subfolders.items()}
            paths.append(f"  {key}: {flow(folders)}" + (f"  # GUESS: {note}" if note else ""))
        else:
            paths.append(f"  {key}: {flow(path)}")
    return [f"{flow(name)}:", *paths, *guessed_lines(facts, "  ")]


def guessed_lines(facts: dict[str, Any], indent: str) -> list[str]:
    """A model's `preprocess`, `inputs` and `task`."""
    guess, lines = facts["guess"], []
    notes = {key: f"GUESS: {' '.join(text.split())}" for key, text in guess["notes"].items()}
    for section in ("preprocess", "inputs", "task"):
        keys, findings = guess[section], guess["findings"]
        own = [
            section,
            *(key for key in notes if key.startswith(f"{section}.") and key[len(section) + 1 :] not in keys),
        ]
        lines += [f"{indent}# {' '.join(findings[section].split())}"] if section in findings else []
        lines += [f"{indent}# {notes[key]}" for key in own if key in notes]
        if keys:
            lines.append(f"{indent}{section}:")
        for key, value in keys.items():
            note = notes.get(f"{section}.{key}")
            lines.append(f"{indent}  {flow(key)}: {flow(value)}" + (f"  # {note}" if note else ""))
    return lines


def print_trials(facts: dict[str, Any]) -> None:
    if trials := facts.get("trials"):
        print("\nChoices tried on your labels. Only the better ones went on to more images")
        rows = [(each["metric"], f"{each['score']:5.1f}", f"on {each['samples']}", each["name"]) for each in trials]
        print_table(rows[:TRIALS_SHOWN], "  ")
        if len(rows) > TRIALS_SHOWN:
            print(f"  and {len(rows) - TRIALS_SHOWN} more")
    for warning in facts["guess"]["warnings"]:
        say(f"warning: {warning}")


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
