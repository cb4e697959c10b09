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

from edgekiln import bundled
from edgekiln.console import print_table, say
from edgekiln.errors import UserError, did_you_mean
from edgekiln.packed import code_root
from edgekiln.project.params_text import flow, with_entry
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
