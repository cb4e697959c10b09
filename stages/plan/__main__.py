from dataclasses import replace
from pathlib import Path
from typing import Any

from stages.lib.declare.errors import UserError
from stages.lib.declare.stage import PRIVATE
from stages.lib.declare.target import LABEL_NAMES
from stages.lib.declare.task import Task, load_task
from stages.lib.graph.io import external_files, read_proto
from stages.lib.graph.metadata import class_names
from stages.lib.labels.attaching import attach_labels
from stages.lib.labels.mask_file import MaskFile
from stages.lib.samples.clips import Frame
from stages.lib.samples.ignored import Ignored, Untracked
from stages.lib.samples.ordering import Candidates, in_runs, linked, ranked, sequences, split
from stages.lib.samples.picking import Partners, Picked, find_pairs, pick, with_frames
from stages.lib.step.console import recorded_warnings, warn
from stages.lib.step.files import CALIBRATED_ON, WHITE, describe, files_of, write_json
from stages.lib.step.job import Job
from stages.plan.function_files import function_files, private_files
from stages.plan.settings import PlanSettings


def main(job: Job) -> None:
    settings, out, ignored = PlanSettings.of(job), job.out_folder(job.plan_folder), Untracked(job.ignored)
    write_json(out / "source.json", _describe_model(Path(settings.onnx), ignored))
    functions = {key: _describe_function(Path(path), settings, ignored) for key, path in settings.functions.items()}
    named = {
        target: {
            key: functions.get(key) or (_describe_model if file.is_onnx else _describe)(Path(file.path), ignored)
            for key, file in files.items()
        }
        for target, files in settings.files.items()
    }

    calibration, holdout, left_out = _pick_both(settings, ignored)
    for minimum in settings.sample_minimums.values():
        if (count := len(calibration.samples)) < minimum.count:
            raise UserError(
                f"{minimum.reason} needs at least {minimum.count} images, and there are {count}. {minimum.remedy}"
            )
    labels, masks = None, MaskFile(out / "masks.bin", job.plan_folder / "masks.bin")
    masks.write_none()
    if settings.labels:
        root = Path(_first_folder(settings.holdout or settings.images or "", settings))
        with recorded_warnings() as of_labels:
            labels = attach_labels(
                settings.labels, _named(job.task, Path(settings.onnx)), root, holdout.samples, ignored, masks
            )
        left_out += of_labels
    for target, entries in named.items():
        names = {LABEL_NAMES: labels["names"]} if labels and settings.holds_names[target] else {}
        write_json(out / "files" / f"{target}.json", entries | names)
    # Calibration never decodes, so an edit to the user's decoder must leave its plan as it is.
    feeding = {entry["path"]: entry for key, entry in functions.items() if key.startswith("preprocess.")}
    every = {entry["path"]: entry for entry in functions.values()}
    write_json(out / "calibration.json", vars(calibration) | {"functions": feeding, "labels": None})
    write_json(out / "holdout.json", vars(holdout) | {"functions": every, "labels": labels, "warnings": left_out})
    exported = [entry for key, entry in functions.items() if key.endswith(".function")]
    write_json(job.out_file(PRIVATE.format(model=job.model)), private_files(settings, exported, ignored))


def _named(task: Task, model: Path) -> Task:
    """With the class names in the model's metadata, if it lists none itself."""
    if "classes" not in task.label_keys or task.classes:
        return task
    names = class_names({entry.key: entry.value for entry in read_proto(model).metadata_props})
    return load_task(task.to_json() | {"classes": names})


def _describe(path: Path, ignored: Ignored) -> dict[str, Any]:
    ignored.refuse(path)
    if not path.is_file():
        raise UserError(f"{path} {'is a folder, where a file is expected' if path.is_dir() else 'does not exist'}.")
    return describe(path)


def _describe_model(path: Path, ignored: Ignored) -> dict[str, Any]:
    external = [_describe(file, ignored) for file in external_files(path)]
    return _describe(path, ignored) | {"external": external}


def _describe_function(path: Path, settings: PlanSettings, ignored: Ignored) -> dict[str, Any]:
    for listed in settings.function_files:
        ignored.refuse(Path(listed))
    needed = [_describe(file, ignored) for file in function_files(path, settings.function_files)]
    return _describe(path, ignored) | {"external": needed}


def _first_folder(folders: str | dict[str, str], settings: PlanSettings) -> str:
    return folders if isinstance(folders, str) else folders[settings.image_inputs[0]]


def _hashes(sample: dict[str, Any]) -> tuple[str, ...]:
    return tuple(file["sha256"] for file in files_of(sample))


def _refuse_mixed_whites(samples: list[dict[str, Any]]) -> None:
    for files in zip(*map(files_of, samples), strict=False):
        if len(whites := {file[WHITE]: file["path"] for file in files if WHITE in file}) > 1:
            (low, dark), *_, (high, bright) = sorted(whites.items())
            raise UserError(
                f"{dark} and {bright} hold floats, and white would be {low:g} in the first and {high:g} in the second. "
                "Set `preprocess.white` to the value that counts as a pixel of 255 in all of them."
            )


def _pick_both(settings: PlanSettings, ignored: Ignored) -> tuple[Picked, Picked, list[str]]:
    """The calibration samples, the holdout, and the warnings about the holdout."""
    skip_bad = settings.bad_images == "skip"

    def find(folders: str | dict[str, str] | None, key: str, purpose: str) -> tuple[Candidates, Partners]:
        if isinstance(folders, dict):
            folders = {name: folders[name] for name in settings.image_inputs}
        files, partners = find_pairs(folders, key, ignored, skip_unpaired=skip_bad) if folders else ({}, {})
        return with_frames(files, purpose, skip_bad), partners

    images, image_partners = find(settings.images, "images", "calibration")
    with recorded_warnings() as unpaired:
        holdout, holdout_partners = find(settings.holdout, "holdout", "holdout")
    one_clip: set[tuple[str, ...]] = set()
    if images and not holdout:
        (images, holdout), holdout_partners = split(images, settings.in_order), image_partners
        if not images:
            folder = _first_folder(settings.images or "", settings)
            raise UserError(f"{folder} holds one sample, and none is left to evaluate on. Set `holdout`.")
        # Its two stretches of time are kept apart.
        one_clip = {(each.sha256,) for each in holdout.values() if isinstance(each, Frame)}
        one_clip = one_clip if len(sequences(images | holdout, False)) == 1 else set()

    def choose(candidates: Candidates, partners: Partners, wanted: int | str, seed: int | str, purpose: str) -> Picked:
        if not candidates:
            return Picked.noise()
        reading = {"skip_bad": skip_bad, "exif": settings.exif, "alpha": settings.alpha}
        order = in_runs(candidates, seed, wanted) if settings.in_order else ranked(candidates, seed)
        picked = pick(order, wanted, purpose, partners=partners, **reading)
        return replace(picked, samples=linked(picked.samples, candidates)) if settings.in_order else picked

    calibration = choose(images, image_partners, settings.samples, settings.seed, "calibration")
    with recorded_warnings() as unread:
        # The holdout ignores `seed`, so that runs with different seeds are scored on the same images.
        evaluation = choose(holdout, holdout_partners, settings.holdout_samples, "holdout", "holdout")
    if not settings.white:
        _refuse_mixed_whites([*calibration.samples, *evaluation.samples])
    if images:
        seen = set(map(_hashes, calibration.samples)) - one_clip
        shared = [sample for sample in evaluation.samples if _hashes(sample) in seen]
        for sample in shared:
            sample[CALIBRATED_ON] = True
        if shared:
            warn(f"{len(shared)} holdout sample(s) are also calibrated on, which flatters the scores.")
    return calibration, evaluation, unpaired + unread
