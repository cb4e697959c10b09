"""Writes a model's entry in params.yaml from what `inspect` found, marking what it had to guess."""

import json
import re
from collections.abc import Mapping
from typing import Any

from edgekiln.console import print_table, say

# Words that YAML 1.1, which some editors and tools still read, takes for something other than text.
RESERVED = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
TRIALS_SHOWN = 12


def model_lines(name: str, settings: Mapping[str, str], facts: dict[str, Any]) -> list[str]:
    """The model's entry under `models`, not indented. `settings` holds the paths of its files."""
    subfolders, note, paths = facts["guess"].get("subfolders"), facts["guess"].get("notes", {}).get("images"), []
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
    notes = {key: f"GUESS: {' '.join(text.split())}" for key, text in guess.get("notes", {}).items()}
    values = {section: guess.get(section) or {} for section in ("preprocess", "inputs", "task")}
    findings = guess.get("findings", {})
    for section, keys in values.items():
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
    for warning in facts["guess"].get("warnings", ()):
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
