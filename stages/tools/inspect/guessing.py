"""A first params.yaml entry for a model.

The graph settles how it is fed. Its `task` and `preprocess` are settled as far as its outputs and the user's labels
go, and whatever remains a guess gets a note.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from stages.lib.declare.errors import UserError
from stages.lib.declare.task import make_task
from stages.lib.graph import layers
from stages.lib.graph.prepared import Prepared
from stages.lib.graph.runtime import Session
from stages.lib.samples.decode import is_array_file
from stages.lib.samples.ignored import files_under, subfolders_of
from stages.lib.samples.picking import Picked, find_pairs, pick, ranked
from stages.lib.scoring.evidence import Reading, Support
from stages.prepare.interface import USUAL_CHANNELS, describe, image_layouts
from stages.tools.inspect.readings import IMAGES_LOOKED_AT, Choices, Subject, find_readings, first_plausible
from stages.tools.inspect.trials import CHANCE, SAMPLES, Race, Trial

# Divisible by every usual stride.
ASSUMED_SIDE = 256
# A model of more multiplications than this gets fewer images, down to a third, or it would be tried for many minutes.
LIGHT_MODEL = 2 * 10**9
# A wrong choice can reach a few points, so a best score under this settles nothing.
LEAST_SCORE = 5


@dataclass
class Guess:
    preprocess: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, Any] = field(default_factory=dict)
    task: dict[str, Any] = field(default_factory=lambda: {"type": "tensors"})
    cut: dict[str, Any] | None = None
    notes: dict[str, str] = field(default_factory=dict)
    """Why a section or a key, such as `preprocess.std`, is only a guess."""
    findings: dict[str, str] = field(default_factory=dict)
    """What settled a section."""
    warnings: list[str] = field(default_factory=list)
    subfolders: dict[str, str] = field(default_factory=dict)
    """For a model with several image inputs: the subfolder of the images that feeds each."""

    def feed(self, graph: ir.Graph, size: Sequence[int] | None, folder: Path | None = None) -> None:
        """What `prepare` needs: the image's layout and size, and a value for each other input."""
        specs = [describe(value) for value in graph.inputs if not value.is_initializer()]
        images = [spec for spec in specs if image_layouts(spec["shape"])]
        channels = USUAL_CHANNELS if images else (4,)
        images = images or [spec for spec in specs if image_layouts(spec["shape"], channels)]
        if len(images) > 1 and folder:
            self._find_subfolders(folder, [spec["name"] for spec in images])
        if len(images) != 1 and not self.subfolders:
            return
        layout, *others = image_layouts(images[0]["shape"], channels)
        if others:
            self._assume("preprocess", "layout", layout, f"the input's shape also fits {others[0]}")
        axes = dict(zip(layout, images[0]["shape"], strict=True))
        sides = list(size or [axes["h"] or ASSUMED_SIDE, axes["w"] or ASSUMED_SIDE])
        if size:
            self.preprocess["size"] = sides
        elif None in (axes["h"], axes["w"]):
            self._assume("preprocess", "size", sides, "the graph leaves it open: use the size that you deploy at")
        if axes["c"] == 4:
            self._assume(
                "preprocess", "color", "rgba", "the input has four channels, so each file's fourth is read too"
            )
        elif axes["c"] == 1 and len(images) == 1:
            self.preprocess["color"] = "gray"
        for spec in specs:
            if spec in images:
                continue
            if (spec["shape"] or [0])[-1] == 2 and "scale" not in spec["name"].lower():
                self._assume("inputs", spec["name"], [sides[::-1]], "taken for the image's width and height")
            else:
                self._assume("inputs", spec["name"], 1, "give the value that your application passes")

    def _find_subfolders(self, folder: Path, inputs: list[str]) -> None:
        self.subfolders = subfolders_by_name(folder, inputs)
        if not self.subfolders and (in_order := subfolders_in_order(folder, inputs)):
            self.subfolders = in_order
            self.notes["images"] = "the subfolders are given to the inputs in alphabetical order"
        if not self.subfolders and not any(is_array_file(file.name) for file in folder.rglob("*")):
            example = ", ".join(f"{name}: FOLDER" for name in inputs)
            self.warnings.append(
                f"the model has {len(inputs)} image inputs, and your images have no subfolder for each. Before "
                f"`dvc repro`, give `images` a folder for each input, as in `{{{example}}}`."
            )

    def adopt(self, reading: Reading, preprocess: Mapping[str, Any], why: str) -> None:
        """Writes down a reading and its preprocessing, all marked as guesses."""
        self.task = dict(reading.task)
        self.notes |= {"task": reading.why} | {f"task.{key}": note for key, note in reading.notes.items()}
        for key, value in preprocess.items():
            if key not in self.preprocess:
                self._assume("preprocess", key, value, why)

    def settle(self, section: str, finding: str, kept: Collection[str] = ()) -> None:
        """Replaces a section's marks, but for the keys in `kept`, with what a trial found."""
        settled = [section, *(f"{section}.{key}" for key in getattr(self, section) if key not in kept)]
        self.notes = {key: note for key, note in self.notes.items() if key not in settled}
        self.findings[section] = finding

    def _assume(self, section: str, key: str, value: Any, why: str) -> None:
        getattr(self, section)[key] = value
        self.notes[f"{section}.{key}"] = why


def subfolders_by_name(folder: Path, inputs: Sequence[str]) -> dict[str, str]:
    """Empty unless each input has a subfolder of its own whose name is, holds or is part of the input's."""
    names, found = subfolders_of(folder), {}
    for name in inputs:
        same = [each for each in names if each.casefold() == name.casefold()]
        alike = [each for each in names if each.casefold() in name.casefold() or name.casefold() in each.casefold()]
        if len(fitting := same or alike) == 1:
            found[name] = fitting[0]
    return found if len(set(found.values())) == len(inputs) else {}


def subfolders_in_order(folder: Path, inputs: Sequence[str]) -> dict[str, str]:
    """Empty unless there are as many subfolders as inputs, and all hold files of the same names."""
    names = subfolders_of(folder)
    stems = {frozenset(file.stem for file in files_under(folder / name)) for name in names}
    return dict(zip(inputs, names, strict=True)) if len(names) == len(inputs) and len(stems) == 1 else {}


@dataclass(frozen=True)
class Given:
    """What the user gave beside the model."""

    images: Path | None
    labels: str | None
    work: Path


def find_meaning(
    guess: Guess, prepared: Prepared, metadata: Mapping[str, str], normalises_itself: bool, given: Given
) -> dict[str, Any]:
    """Fills in `guess`. Gives the number of `samples`, and with labels the `trials` or a `labels_problem`."""
    if (image := prepared.interface["image"]) is None:
        guess.notes["task"] = "the model has no image input, so its outputs are compared as plain numbers"
        return {}
    thinning = min(max(layers.work(layers.layers(prepared.model.graph)) / LIGHT_MODEL, 1), 3)
    choices = Choices(image, normalises_itself)
    found: dict[str, Any] = {}
    count = round(SAMPLES / thinning) if given.labels else IMAGES_LOOKED_AT
    folders = {name: f"{given.images}/{subfolder}" for name, subfolder in guess.subfolders.items()}
    try:
        by_name, partners = find_pairs(folders or str(given.images), "images") if given.images else ({}, {})
        files = ranked(by_name, "holdout")
        picked = pick(files, count, "trial", skip_bad=True, exif=True, partners=partners) if files else Picked.noise()
        plan: dict[str, Any] = vars(picked) | {"functions": {}}
        found["samples"] = len(files)
        subject = Subject(Session(prepared.model), prepared.interface, metadata, plan, dict(guess.preprocess), choices)
        readings = find_readings(subject)
    except UserError as error:
        _give_up(guess, choices, f"the model could not be tried on your images: {error}")
        return {"labels_problem": str(error)} if given.labels else {}
    if given.images and given.labels:
        labelled = given.images / next(iter(guess.subfolders.values()), "")
        found |= _try_on_labels(guess, Race(subject, labelled, given.labels, given.work, thinning), readings)
    if not guess.findings:
        _guess_without_labels(guess, subject, [each for each in readings if each.support > Support.POSSIBLE])
    return found


def _try_on_labels(guess: Guess, race: Race, readings: list[Reading]) -> dict[str, Any]:
    """Scores of different tasks do not compare, so the tasks take turns, the likeliest first."""
    readings = [reading for reading in readings if make_task(reading.task).takes_labels()]
    finalists: list[Trial] = []
    for task_type in dict.fromkeys(reading.task["type"] for reading in readings):
        finalists = race.run([reading for reading in readings if reading.task["type"] == task_type])
        if finalists and not _doubt(finalists[0]):
            _settle(guess, finalists, len(race.trials))
            break
    if not race.trials:
        return {"labels_problem": race.problems[0]} if race.problems else {}
    trials = sorted(race.trials, key=lambda trial: (trial not in finalists[:1], -trial.seen, -trial.score))
    best = trials[0]
    if not guess.findings:
        doubt = _doubt(best) or ""
        guess.warnings.append(
            f"none of the {len(trials)} choices of format and preprocessing fits your labels. {doubt} "
            "So `preprocess` and `task` are still guesses: set them as the model was trained, and check that the "
            "labels number the classes as it does."
        )
    return {
        "trials": [
            {"name": each.name(best), "preprocess": each.preprocess, "task": each.reading.task}
            | {"metric": each.metric, "score": each.score, "samples": each.seen}
            for each in trials
        ]
    }


def _doubt(best: Trial) -> str | None:
    """Why the best trial settles nothing."""
    figure = f"{best.metric} {best.score:.1f}"
    if best.score < LEAST_SCORE or best.scorer.unscored() or best.scorer.float_failure():
        return " ".join([f"The best scores {figure}.", *best.scorer.misfits()])
    if best.score <= (blind := best.scorer.blind_score()):
        return f"The best scores {figure}, and one answer for every image would score {blind:.1f}."
    return None


def _settle(guess: Guess, finalists: list[Trial], count: int) -> None:
    best, fixed = finalists[0], list(guess.preprocess)
    guess.adopt(best.reading, best.preprocess, "")
    figure = f"{best.metric} {best.score:.1f} on {best.seen} samples"
    guess.settle("preprocess", f"The best of {count} choices on your labels: {figure}.", fixed)
    guess.settle("task", f"Your labels confirm that {best.reading.why}.", best.reading.notes)
    for rival in finalists[:0:-1]:
        if rival.score >= best.score * (1 - CHANCE):
            section = "preprocess" if rival.reading is best.reading else "task"
            guess.notes[section] = f"this scores about the same: {rival.name(best)} ({rival.score:.1f})"
    guess.warnings += best.scorer.misfits()


def _guess_without_labels(guess: Guess, subject: Subject, readings: list[Reading]) -> None:
    choices = subject.choices
    if not readings:
        cause = "their shapes alone do not" if subject.plan["synthetic"] else "neither their shapes nor their values"
        remedy = "Give --images, or set" if subject.plan["synthetic"] else "Set"
        return _give_up(guess, choices, f"{cause} show what the outputs mean. {remedy} `type` yourself")
    found = first_plausible(subject, readings)
    if isinstance(found, str):
        guess.warnings.append(f"the outputs' results make no sense with the settings that were guessed. {found}")
    reading, pixels = (readings[0], choices.usual(readings[0])[0]) if isinstance(found, str) else found
    usual, resize = choices.usual(reading)
    why = "the usual choice" if pixels == usual else "with the usual pixel values, the model finds nothing"
    guess.adopt(reading, resize | choices.pixels()[pixels], why)
    if choices.normalises_itself and "std" in guess.preprocess:
        guess.notes["preprocess.std"] = "the graph seems to normalise the pixels itself"


def _give_up(guess: Guess, choices: Choices, why: str) -> None:
    reading = Reading(guess.task, Support.POSSIBLE, f"the outputs are compared as plain numbers, since {why}")
    pixels, resize = choices.usual(reading)
    guess.adopt(reading, resize | choices.pixels()[pixels], "the usual choice")
    guess.warnings.append(f"{reading.why.rstrip('.')}.")
