"""An exported model, from a file to its results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from stages.export.device.functions import Functions
from stages.lib.declare.errors import UserError
from stages.lib.declare.plugins import target_module, task_module
from stages.lib.declare.preprocess import Preprocess
from stages.lib.declare.task import make_task
from stages.lib.samples.decode import Stored, is_array_file
from stages.lib.samples.feeder import Feeder, Sample
from stages.lib.scoring.decoding import Decoding, first_row
from stages.lib.step.feedback import Feedback, loops_of
from stages.lib.step.files import PAIRED, describe, read_json
from stages.lib.step.predictor import Arrays, Decoded, Predictor

if TYPE_CHECKING:
    from stages.lib.graph.session import Chain

MANIFEST, SCHEMA = "manifest.json", "manifest.schema.json"
FRAME_TYPES = ("uint8", "uint16", "float32")


@dataclass(frozen=True)
class Network:
    """ONNX Runtime is imported only where it is used, so that an artifact with no cut needs just its own runtime."""

    predictor: Predictor
    chain: "Chain | None" = None

    @classmethod
    def of_export(cls, manifest: Mapping[str, Any], folder: Path, threads: int) -> "Network":
        chain = None
        if ends := {part["role"]: part["files"][0] for part in manifest["parts"] if part["role"] != "body"}:
            from stages.lib.graph.session import Chain, FileSession

            chain = Chain(**{role: FileSession(folder / file, threads) for role, file in ends.items()})
        predictor = target_module(manifest["target"]["section"], "predictor").PREDICTOR
        return cls(predictor(folder, read_json(folder / "provenance.json"), threads), chain)

    def in_float(self, folder: Path, is_body: bool) -> "Network":
        """From a float body for the same runtime, or else from the whole source model."""
        threads = self.predictor.threads
        if is_body:
            return Network(type(self.predictor)(folder, read_json(folder / "provenance.json"), threads), self.chain)
        from stages.lib.graph.session import OnnxPredictor

        return Network(OnnxPredictor(folder, {}, threads))

    def run(self, feeds: Arrays, pixels: Arrays) -> Arrays:
        """The source's outputs, or the results that the artifact has decoded itself."""
        return self.run_tail(feeds, self.run_body(feeds, pixels))

    def run_body(self, feeds: Arrays, pixels: Arrays) -> Arrays:
        """Runs the head too."""
        return self.predictor.predict(self.body_inputs(feeds, pixels))

    def body_inputs(self, feeds: Arrays, pixels: Arrays) -> Arrays:
        return (self.chain.before(feeds) if self.chain else feeds) | pixels

    def run_tail(self, feeds: Arrays, body_outputs: Arrays) -> Arrays:
        return self.chain.after(feeds, body_outputs) if self.chain else body_outputs


class Processing:
    """What comes before the network and after it. `load` gives a function of the user's, from its `FILE.py:NAME`."""

    def __init__(self, manifest: Mapping[str, Any], load: Callable[[str], Callable[..., Any]]) -> None:
        self._interface = manifest["source"]
        preprocess = Preprocess.from_json(manifest["preprocess"]["settings"])
        task, image = make_task(manifest["decoding"]["settings"]), self._interface["image"]
        self._results = task_module(task.type, "results").results
        function = load(preprocess.function) if preprocess.function else None
        self._feeder = Feeder(self._interface, preprocess, function)
        self.decoding = Decoding(
            task=task,
            size=tuple(image["size"]) if image else None,
            function=load(task.function) if task.function else None,
            class_names=dict(enumerate(manifest["classes"])),
            color=preprocess.color,
        )

    def load(self, entry: Mapping[str, Any]) -> Sample:
        """`entry` is a sample as a plan lists it."""
        return self._feeder.from_entry(entry)

    @property
    def image_names(self) -> list[str]:
        """The inputs that each take one image. A model with none takes one file all the same."""
        return list(self._feeder.images) or [""]

    def load_files(self, paths: Sequence[Path]) -> Sample:
        """An image for each image input, or one .npy or .npz file."""
        if missing := [path for path in paths if not path.is_file()]:
            raise UserError(f"{missing[0]} is not a file.")
        first, *others = (describe(path.absolute()) for path in paths)
        if others or not is_array_file(first["path"]):
            self._check_count(len(paths))
        return self.load(first | {PAIRED: dict(zip(self.image_names[1:], others, strict=False))})

    def load_frames(self, frames: Sequence[np.ndarray]) -> Sample:
        self._check_count(len(frames))
        channels = max(3, self._feeder.preprocess.channels)
        images = [frame if frame.ndim != 2 else np.dstack([frame] * 3) for frame in frames]
        if any(each.dtype.name not in FRAME_TYPES or each.shape[2:] != (channels,) or not each.size for each in images):
            raise UserError(
                f"a frame must be a uint8 array of height x width x {channels}, in RGB order. It may also be gray, "
                "or of uint16 or float32 as an image file holds them."
            )
        levels = (Stored.of(each).levels(self._feeder.preprocess.white) for each in images)
        return self._feeder.from_pixels(dict(zip(self.image_names, levels, strict=True)))

    def with_inputs(self, sample: Sample, values: Mapping[str, Any]) -> Sample:
        return self._feeder.with_inputs(sample, values)

    def _check_count(self, count: int) -> None:
        if count != len(names := self.image_names):
            raise UserError(f"the model takes {len(names)} image(s) at a time ({', '.join(names)}), and got {count}.")

    def pixels(self, sample: Sample, provenance: Mapping[str, Any]) -> Arrays:
        """The inputs that the artifact takes as pixels."""
        return self._feeder.pixels_for(sample, provenance)

    def results(self, sample: Sample, outputs: Arrays, decoding: Decoding | None = None) -> dict[str, Any]:
        return self._results(self.for_decoder(outputs), sample.geometry, decoding or self.decoding)

    def for_checking(self, settings: Mapping[str, Any] | None = None) -> Decoding:
        """With no lowest score, since a drawn image may give none above it. `settings` replace the task's."""
        settings = settings or self.decoding.task.to_json()
        lowered = dict.fromkeys(filter(None, [self.decoding.task.lowest_score_key]), 0.0)
        return replace(self.decoding, task=make_task({**settings, **lowered}))

    def for_decoder(self, outputs: Arrays) -> Arrays:
        """In the source's order, and of one sample."""
        if isinstance(outputs, Decoded):
            return outputs
        in_order = {each["name"]: outputs[each["name"]] for each in self._interface["outputs"]}
        return first_row(in_order, self._interface["batch"])


class Model:
    """Call it with an image for each image input, as a path or an RGB array, or with an .npy or .npz file of inputs.

    `inputs` gives values to the inputs that have a range. A state is kept from call to call, until `reset`.
    """

    def __init__(self, folder: Path, threads: int = 1) -> None:
        self.folder, self.threads = folder.absolute(), threads
        self.manifest = read_manifest(self.folder)
        _refuse_failed(self.manifest)
        with ExitStack() as held:
            functions = Functions(self.folder, self.manifest["functions"])
            held.callback(functions.close)
            self.processing = Processing(self.manifest, functions.load)
            self.network = Network.of_export(self.manifest, self.folder, threads)
            held.enter_context(self.network.predictor)
            self._held = held.pop_all()
        self._feedback = Feedback(self.network.predictor.predict, loops_of(self.manifest["source"]["inputs"]))

    def __call__(self, *images: Path | str | np.ndarray, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        if frames := [image for image in images if isinstance(image, np.ndarray)]:
            sample = self.processing.load_frames(frames)
        else:
            sample = self.processing.load_files([Path(str(image)) for image in images])
        sample = self.processing.with_inputs(sample, inputs or {})
        return self.processing.results(sample, self.network.run_tail(sample.feeds, self.run_body(sample)))

    def run_body(self, sample: Sample, follows: bool = True) -> Arrays:
        return self._feedback(self.network.body_inputs(sample.feeds, self.pixels(sample)), follows)

    def reset(self) -> None:
        """Starts a new clip."""
        self._feedback.reset()

    def load_known(self) -> Sample:
        known = self.manifest["known"]
        return self.processing.load_files([self.folder / name for name in (known["input"], *known["paired"])])

    def pixels(self, sample: Sample) -> Arrays:
        return self.processing.pixels(sample, self.network.predictor.provenance)

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()


def _refuse_failed(manifest: Mapping[str, Any]) -> None:
    verdict, name = manifest["verdict"], manifest["name"]
    if not (verdict["passed"] or verdict["forced"]):
        reasons = "".join(f"\n  {each['message']}" for each in verdict["reasons"])
        raise UserError(
            f"{name} failed its verdict, so this export does not run:{reasons}\n"
            f"Put that right in its project, or export it there with `edgekiln export {name} DIR --force`."
        )


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest: dict[str, Any] = read_json(folder / MANIFEST)
    except (UserError, ValueError):
        raise UserError(f"{folder / MANIFEST} is missing, or is not valid JSON. Copy the export again.") from None
    for key in read_json(folder / SCHEMA)["required"] if (folder / SCHEMA).is_file() else ():
        if not isinstance(manifest, dict) or key not in manifest:
            raise UserError(f"{folder / MANIFEST} has no `{key}`. Copy the export again.")
    if missing := [name for name in manifest["files"] if not (folder / name).is_file()]:
        raise UserError(f"{folder / missing[0]} is missing. Copy the whole export again.")
    return manifest
