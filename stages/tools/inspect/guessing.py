"""A first params.yaml entry for a model.

The graph settles how it is fed. Its `task` and `preprocess` are settled as far as its outputs and the user's labels
go. Whatever remains a guess gets a note, and makes its section `unconfirmed`.
"""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from stages.lib.samples.ordering import ranked
from stages.lib.samples.picking import Picked, find_pairs, pick, with_frames
from stages.lib.scoring.evidence import Reading, Support, Unsupported
from stages.lib.scoring.misfits import EXIF
from stages.lib.step.files import ORIENTATION
from stages.prepare.interface import USUAL_CHANNELS, describe, image_layouts
from stages.tools.inspect.readings import (
    IMAGES_COMPARED,
    Choices,
    Subject,
    find_readings,
    first_plausible,
    imbalances,
    likeliest_pixels,
)
from stages.tools.inspect.scaling import Keys, from_constants, from_metadata, quantized_range
from stages.tools.inspect.trials import SAMPLES, Race, Trial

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
        for name, output in _states(specs, [describe(value) for value in graph.outputs]).items():
            self._assume("inputs", name, {"from": output}, "taken for a state, which starts at zero and is fed back")
        specs = [spec for spec in specs if spec["name"] not in self.inputs]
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
        if axes["c"] == 4 and "color" not in self.preprocess:
            self._assume(
                "preprocess", "color", "rgba", "the input has four channels, so each file's fourth is read too"
            )
        elif axes["c"] == 1 and len(images) == 1:
            self.preprocess.setdefault("color", "gray")
        for spec in specs:
            if spec in images:
                continue
            if (spec["shape"] or [0])[-1] == 2 and "scale" not in spec["name"].lower():
                self._assume("inputs", spec["name"], [sides[::-1]], "taken for the image's width and height")
            else:
                why = "write {range: [LOW, HIGH]} for the values that your application passes, or {fixed: VALUE}"
                self._assume("inputs", spec["name"], 1, why)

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

    def take_metadata(self, keys: Keys, image: Mapping[str, Any]) -> None:
        """Where the user has stated a part of the preprocessing, that part is the user's."""
        parts = [("mean", "std"), ("color",), ("resize", "short_side", "interpolation")]
        suited = [image["dtype"].startswith("float"), image["channels"] == 3, True]
        names = (
            key
            for part, suits in zip(parts, suited, strict=True)
            if suits and not {*part} & {*self.preprocess}
            for key in part
        )
        if taken := {key: keys[key] for key in names if key in keys}:
            self.preprocess |= taken
            self.findings["preprocess"] = f"The model's metadata gives {', '.join(taken)}."

    @property
    def unconfirmed(self) -> list[str]:
        guessed = {key.partition(".")[0] for key in self.notes}
        return [section for section in ("images", "preprocess", "inputs", "task") if section in guessed]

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


def _states(inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> dict[str, str]:
    """For each input but the first, an output of its shape that has a like name, or that is no picture."""
    found: dict[str, str] = {}
    for spec in (each for each in inputs[1:] if len(each["shape"] or ()) > 1):
        shape = spec["shape"]
        fitting = [
            each["name"]
            for each in outputs
            if (each["dtype"], len(each["shape"] or ())) == (spec["dtype"], len(shape))
            and all(None in pair or pair[0] == pair[1] for pair in zip(shape, each["shape"], strict=True))
            and each["name"] not in found.values()
        ]
        is_plain = len(shape) > 2 and None not in shape[1:] and not image_layouts(shape)
        if len(outputs) > 1 and (best := difflib.get_close_matches(spec["name"], fitting, 1, 0 if is_plain else 0.6)):
            found[spec["name"]] = best[0]
    return found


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


def find_meaning(guess: Guess, prepared: Prepared, metadata: Mapping[str, str], given: Given) -> dict[str, Any]:
    """Fills in `guess`. Gives the number of `samples`, and with labels the `trials` or a `labels_problem`."""
    if (image := prepared.interface["image"]) is None:
        guess.notes["task"] = "the model has no image input, so its outputs are compared as plain numbers"
        return {}
    guess.take_metadata(from_metadata(metadata, image["size"]), image)
    thinning = min(max(layers.work(layers.layers(prepared.model.graph)) / LIGHT_MODEL, 1), 3)
    choices = Choices(image, dict(guess.preprocess), from_constants(prepared), bounds=quantized_range(prepared))
    found: dict[str, Any] = {}
    imbalance: dict[str, float] = {}
    try:
        picked, found["samples"] = _some_samples(guess, given, round(SAMPLES / thinning))
        sizes = {(each.get("height"), each.get("width")) for each in picked.samples}
        choices = replace(choices, have_its_size=sizes == {tuple(image["size"])})
        plan: dict[str, Any] = vars(picked) | {"functions": {}}
        subject = Subject(Session(prepared.model), prepared.interface, metadata, plan, choices.stated, choices)
        imbalance = imbalances(subject, prepared.model)
        readings = find_readings(subject, min(imbalance, key=imbalance.__getitem__, default=""))
    except Unsupported as reason:
        _give_up(guess, choices, imbalance, str(reason))
        return found
    except UserError as error:
        _give_up(guess, choices, imbalance, f"the model could not be tried on your images: {error}")
        return {"labels_problem": str(error)} if given.labels else {}
    if given.images and given.labels:
        race = Race(
            subject, given.images / next(iter(guess.subfolders.values()), ""), given.labels, given.work, thinning
        )
        found |= _try_on_labels(guess, race, readings)
    if "task" not in guess.findings:
        _guess_without_labels(guess, subject, [each for each in readings if each.support > Support.POSSIBLE], imbalance)
    return found


def _some_samples(guess: Guess, given: Given, most: int) -> tuple[Picked, int]:
    """Also gives how many there are in all."""
    if not given.images:
        return Picked.noise(), 0
    folders = {name: f"{given.images}/{subfolder}" for name, subfolder in guess.subfolders.items()}
    files, partners = find_pairs(folders or str(given.images), "images")
    candidates = ranked(with_frames(files, "trial", skip_bad=True), "holdout")
    count = most if given.labels else IMAGES_COMPARED
    return pick(candidates, count, "trial", skip_bad=True, exif=True, partners=partners), len(candidates)


def _try_on_labels(guess: Guess, race: Race, readings: list[Reading]) -> dict[str, Any]:
    """Scores of different tasks do not compare, so the tasks take turns, the likeliest first."""
    readings = [reading for reading in readings if make_task(reading.task).takes_labels()]
    finalists = _finalists(race, readings)
    is_suspect = not finalists or any(doubt.kind == EXIF for doubt in finalists[0].scorer.doubts())
    if is_suspect and any(ORIENTATION in sample for sample in race.subject.plan["samples"]):
        unturned = _as_stored(race)
        if others := _finalists(unturned, readings):
            race, finalists, guess.preprocess["exif"] = unturned, others, False
    if finalists and not _doubt(finalists[0]):
        _settle(guess, finalists, len(race.trials))
    if not race.trials:
        return {"labels_problem": race.problems[0]} if race.problems else {}
    trials = sorted(race.trials, key=lambda trial: (trial not in finalists[:1], -trial.seen, -trial.score))
    best = trials[0]
    if "task" not in guess.findings:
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


def _finalists(race: Race, readings: list[Reading]) -> list[Trial]:
    finalists: list[Trial] = []
    for task_type in dict.fromkeys(reading.task["type"] for reading in readings):
        finalists = race.run([reading for reading in readings if reading.task["type"] == task_type])
        if finalists and not _doubt(finalists[0]):
            break
    return finalists


def _as_stored(race: Race) -> Race:
    """The same race, with no image turned by its EXIF orientation."""
    subject = race.subject
    samples = [
        each | {"height": each["width"], "width": each["height"]} if each.get(ORIENTATION, 1) > 4 else each
        for each in subject.plan["samples"]
    ]
    unturned = replace(subject, plan=subject.plan | {"samples": samples}, fixed=subject.fixed | {"exif": False})
    return Race(unturned, race.images, race.labels, race.work, race.thinning)


def _doubt(best: Trial) -> str | None:
    """Why the best trial settles nothing."""
    figure = f"{best.metric} {best.score:.1f}"
    if best.score < LEAST_SCORE or best.scorer.unscored() or best.scorer.float_failure():
        return " ".join([f"The best scores {figure}.", *best.scorer.misfits()])
    if best.score <= (blind := best.scorer.blind_score()):
        return f"The best scores {figure}, and one answer for every image would score {blind:.1f}."
    return None


def _settle(guess: Guess, finalists: list[Trial], count: int) -> None:
    (best, *rivals), fixed = finalists, list(guess.preprocess)
    guess.adopt(best.reading, best.preprocess, "")
    guess.task |= best.scorer.likely_settings()
    figure = f"{best.metric} {best.score:.1f} on {best.seen} samples"
    guess.settle("preprocess", f"Chosen among {count} choices on your labels: {figure}.", fixed)
    guess.settle("task", f"Your labels confirm that {best.reading.why}.", best.reading.notes)
    for rival in reversed(rivals):
        differing = {"preprocess": rival.pixels != best.pixels, "task": rival.reading.task != best.reading.task}
        note = f"your labels cannot tell it from this: {rival.name(best)} ({rival.score:.1f})"
        guess.notes |= {section: note for section, differs in differing.items() if differs}
    guess.warnings += [each.message for each in best.scorer.doubts() if each.kind != "aligned"]


def _guess_without_labels(guess: Guess, subject: Subject, readings: list[Reading], imbalance: dict[str, float]) -> None:
    choices = subject.choices
    if not readings:
        cause = "their shapes alone do not" if subject.plan["synthetic"] else "neither their shapes nor their values"
        remedy = "Give --images, or set" if subject.plan["synthetic"] else "Set"
        return _give_up(guess, choices, imbalance, f"{cause} show what the outputs mean. {remedy} `type` yourself")
    found = first_plausible(subject, readings, imbalance)
    if isinstance(found, str):
        guess.warnings.append(f"the outputs' results make no sense with the settings that were guessed. {found}")
        return _adopt(guess, choices, readings[0], imbalance)
    reading, pixels = found
    _adopt(guess, choices, reading, imbalance, pixels)
    if [each for each in readings if each.support == Support.STATED] == [reading]:
        guess.settle("task", f"{reading.why[0].upper()}{reading.why[1:]}.", reading.notes)


def _adopt(guess: Guess, choices: Choices, reading: Reading, imbalance: dict[str, float], pixels: str = "") -> None:
    likeliest, resize = likeliest_pixels(choices, reading, imbalance)[0], choices.usual(reading)[1]
    keys = choices.pixels()[pixels or likeliest]
    if pixels not in ("", likeliest):
        why = "the model's answers on your images fit these best"
    elif choices.by_constants:
        why = "the graph's own arithmetic on its input fits these"
    else:
        why = "the biases of the model's layers fit these best" if imbalance else "the usual choice"
    if choices.have_its_size:
        guess.preprocess = resize | guess.preprocess
    guess.adopt(reading, resize | keys, "the usual choice")
    guess.notes |= {f"preprocess.{key}": why for key in ("mean", "std") if key in keys}


def _give_up(guess: Guess, choices: Choices, imbalance: dict[str, float], why: str) -> None:
    reading = Reading(guess.task, Support.POSSIBLE, f"the outputs are compared as plain numbers, since {why}")
    _adopt(guess, choices, reading, imbalance)
    guess.warnings.append(f"{reading.why.rstrip('.')}.")
