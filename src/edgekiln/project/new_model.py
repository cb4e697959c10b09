"""What `init` and `add` write into params.yaml for a model: its settings and its first targets.

What was only guessed is marked. The entries go into the file's text, so that the user's layout and comments stay.
"""

import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template
from typing import Any

from ruamel.yaml import YAML, nodes

from edgekiln import bundled
from edgekiln.console import print_table, say
from edgekiln.errors import UserError, did_you_mean
from edgekiln.packed import code_root
from edgekiln.project.pipeline import SCHEMA
from edgekiln.project.sources import Sources
from edgekiln.project.tool import inspect_model
from edgekiln.run.configure import Config, read_config
from edgekiln.run.step import ask_pipeline

GATES = """
# `edgekiln check` fails any target that has clearly lost accuracy. A gate sets another limit, or one on size or speed.
# gates:
#   {example}
"""
# Words that YAML 1.1, which some editors and tools still read, takes for something other than text.
RESERVED = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")
TRIALS_SHOWN = 12


@dataclass(frozen=True)
class NewModel:
    name: str
    sources: Sources
    size: list[int] | None
    kinds: Sequence[str]
    """The sections to add a target to. Empty: those that the targets themselves propose."""
    preprocess: Mapping[str, Any] = field(default_factory=dict)
    """The keys that the user has stated."""

    def added_to(self, text: str, pipeline: Path) -> tuple[str, Config]:
        """The text of params.yaml with this model in it, and how the pipeline in that folder resolves it."""
        settings = self.sources.settings
        self._check_kinds(pipeline)
        facts = inspect_model(pipeline, self.sources, self.size, self.preprocess)
        if facts["problem"]:
            raise UserError(
                f"{facts['problem'].rstrip('.')}.\nNothing was changed. If a setting can mend that, start a project "
                "with no --model, and write the model's entry in params.yaml yourself."
            )
        if facts.get("labels_problem"):
            say(f"warning: the labels could not be tried. Fix this before `dvc repro`: {facts['labels_problem']}")
        print_trials(facts)
        lines = model_lines(self.name, settings, facts)
        try:
            return self._resolved(text, lines, facts, pipeline, has_labels="labels" in settings)
        except UserError as error:
            if "labels" not in settings:
                raise
            # Such as labels for a model whose task could not be guessed.
            lines = [f"  # {line.lstrip()}" if line.startswith("  labels: ") else line for line in lines]
            resolved = self._resolved(text, lines, facts, pipeline, has_labels=False)
            say(f"warning: `labels` is commented out in params.yaml, since it cannot be used yet:\n  {error}")
            return resolved

    def _check_kinds(self, pipeline: Path) -> None:
        known = _suggestions(pipeline, has_images="images" in self.sources.settings)["targets"] if self.kinds else {}
        for kind in self.kinds:
            if kind not in known:
                raise UserError(f"--target: there is no kind of target {kind!r}. {did_you_mean(kind, known)}")
            if known[kind]["needs_images"] and "images" not in self.sources.settings:
                raise UserError(f"--target {kind} calibrates on real images: add --images.")

    def _resolved(
        self, text: str, lines: list[str], facts: dict[str, Any], pipeline: Path, *, has_labels: bool
    ) -> tuple[str, Config]:
        guess, settings = facts["guess"], self.sources.settings
        suggested = _suggestions(
            pipeline,
            has_images="images" in settings,
            has_samples="images" in settings or "holdout" in settings,
            scored=facts.get("samples") and (facts["samples"] if "holdout" in settings else facts["samples"] // 5 or 1),
            has_labels=has_labels,
            task=guess["task"].get("type"),
            cut=guess["cut"],
        )
        targets, scored = suggested["targets"], []
        text = with_entry(text, "models", lines)
        for kind in dict.fromkeys(self.kinds) or [kind for kind in targets if targets[kind]["by_default"]]:
            first = targets[kind]
            name, note = f"{self.name}-{first['suffix']}", f"  # GUESS: {first['note']}" if first["note"] else ""
            line = f"{flow(name)}: {flow({'model': self.name, **first['settings']})}{note}"
            text = with_entry(text, kind, [line], first["about"])
            scored += [name] if first["is_scored"] else []
        if scored and not re.search(r"^(# )?gates:", text, re.MULTILINE):
            text += GATES.format(example=f"{flow(scored[0])}: {flow(suggested['gate'])}")
        config = resolve(text, pipeline)
        if scored and suggested["warning"]:
            say(f"warning: {suggested['warning']}")
        return text, config


def empty_params(name: str) -> str:
    """With no model yet. The comments show a target of each kind for a model of this name."""
    examples = [
        f"#   {kind}: " + flow({f"{name}-{first['suffix']}": {"model": name, **first["settings"]}})
        for kind, first in _suggestions(bundled.pipeline_root(), has_images=True)["targets"].items()
    ]
    return Template(bundled.template("params.yaml")).substitute(schema=SCHEMA, examples="\n".join(examples))


def resolve(text: str, pipeline: Path) -> Config:
    """Checks a params.yaml that is not written yet."""
    with tempfile.TemporaryDirectory(prefix="edgekiln-") as folder:
        Path(folder, "stages").symlink_to(code_root(pipeline) / "stages")
        Path(folder, "docker").symlink_to(pipeline / "docker")
        Path(folder, "params.yaml").write_bytes(text.encode())
        return read_config(Path(folder))


def _suggestions(pipeline: Path, **facts: Any) -> dict[str, Any]:
    return dict(json.loads(ask_pipeline(pipeline, "stages.tools.suggest", json.dumps(facts))))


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
    """A model's `unconfirmed`, `preprocess`, `inputs` and `task`."""
    guess, lines = facts["guess"], []
    if guess["unconfirmed"]:
        about = "its targets fail `edgekiln check` until you have checked these, and deleted this line"
        lines.append(f"{indent}unconfirmed: {flow(guess['unconfirmed'])}  # {about}")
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
