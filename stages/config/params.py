"""params.yaml as a whole: its six sections, and the checks that span them."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from stages.config.document import Document
from stages.config.gates import Gate, check_gates
from stages.config.messages import explain
from stages.lib.core.errors import UserError, listing, suggest
from stages.lib.core.model import Model
from stages.lib.core.settings import Key, KeyProblem, Name, Section
from stages.lib.core.target import CutTarget, Target
from stages.targets.coreml.settings import CoremlTarget
from stages.targets.hailo.settings import HailoTarget
from stages.targets.quantize.settings import QuantizeTarget

Finding = tuple[Key, str]


class Params(Section):
    models: dict[Name, Model]
    """The float models, and how to feed and score each."""
    cut: dict[Name, CutTarget]
    """Float ONNX artifacts."""
    quantize: dict[Name, QuantizeTarget]
    """INT8 and fp16 ONNX artifacts."""
    coreml: dict[Name, CoremlTarget]
    """Core ML packages."""
    hailo: dict[Name, HailoTarget]
    """Hailo HEFs."""
    gates: dict[str, dict[str, Gate]]
    """Bounds on each target's metrics, for `edgekiln check`."""

    def targets(self) -> list[tuple[str, Target]]:
        return [*self.cut.items(), *self.quantize.items(), *self.coreml.items(), *self.hailo.items()]

    def warnings(self) -> Iterator[Finding]:
        for name, model in self.models.items():
            yield from ((("models", name, "preprocess", *key), text) for key, text in model.preprocess.warnings())
        for name, target in self.targets():
            yield from (((target.section, name, *key), text) for key, text in target.warnings())


def validate(document: Document) -> Params:
    """Every fault of the file in one error, each with its line."""
    try:
        params = Params.model_validate(document.content)
    except ValidationError as error:
        problems = list(explain(error, Params))
    else:
        problems = [*_name_clashes(params), *_misfits(params), *_missing_files(params, document.path.parent)]
    if problems:
        raise UserError(listing((f"{document.locate(key)}: {text}" for key, text in problems), 20, "\n       "))
    return params


def _name_clashes(params: Params) -> Iterator[Finding]:
    """Case is folded, since the names become folders, also on macOS."""
    for keys in ([("models", name) for name in params.models], [(t.section, name) for name, t in params.targets()]):
        first: dict[str, tuple[str, str]] = {}
        for key in keys:
            if (taken := first.setdefault(key[1].lower(), key)) != key:
                yield key, f"this name is taken by {'.'.join(taken)}. Rename one of them."


def _misfits(params: Params) -> Iterator[Finding]:
    targets = dict(params.targets())
    for name in params.gates:
        if name not in targets:
            yield ("gates", name), f"there is no target of this name.{suggest(name, targets)}"
    for name, target in params.targets():
        model = params.models.get(target.model)
        if model is None:
            near = suggest(target.model, params.models)
            yield (target.section, name, "model"), f"`models` has no {target.model!r}.{near}"
            continue
        try:
            target.check(model)
        except KeyProblem as problem:
            yield (target.section, name, *problem.key), str(problem)
        try:
            check_gates(params.gates.get(name, {}), target.section, model)
        except KeyProblem as problem:
            yield ("gates", name, *problem.key), str(problem)


def _missing_files(params: Params, root: Path) -> Iterator[Finding]:
    # A clone that only gates or reports has pulled no data, and needs none.
    if not (root / "data").is_dir():
        return
    named: dict[Key, str] = {}
    for name, model in params.models.items():
        named |= {("models", name, *key): path for key, path in model.files().items()}
    for name, target in params.targets():
        named |= {(target.section, name, key): path for key, path in target.files().items()}
    for key, path in named.items():
        if problem := _absence(root, Path(path)):
            yield key, problem


def _absence(root: Path, path: Path) -> str | None:
    try:
        if (root / path).exists():
            return None
        beside = [entry.name for entry in islice((root / path.parent).glob("*"), 2000)]
    except (OSError, ValueError) as error:
        return f"this path cannot be read: {getattr(error, 'strerror', error)}."
    return f"{path} does not exist." + (suggest(path.name, beside) or " Put it there, or run `dvc pull`.")
