"""params.yaml as a whole: its sections, and the checks that span them."""

import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError, create_model

from stages.config.document import Document
from stages.config.validation import STRICT, explain, validating
from stages.export.settings import ExportSettings
from stages.lib.declare.errors import UserError, listing, suggest
from stages.lib.declare.metrics import Metric
from stages.lib.declare.model import Model
from stages.lib.declare.plugins import target_module, target_names
from stages.lib.declare.settings import Key, KeyProblem, Name
from stages.lib.declare.target import Target, TargetSettings
from stages.report.settings import PageSettings
from stages.verdict.settings import Gate, on_devices

Finding = tuple[Key, str]
Entries = dict[tuple[str, str], TargetSettings]


@dataclass(frozen=True)
class Params:
    models: dict[str, Model]
    targets: dict[str, Target[Any]]
    """In the order of the file."""
    gates: dict[str, dict[str, Gate]]
    exports: dict[str, ExportSettings]
    page: PageSettings

    def warnings(self) -> Iterator[Finding]:
        for name, model in self.models.items():
            yield from ((("models", name, "preprocess", *key), text) for key, text in model.preprocess.warnings())
        for name, target in self.targets.items():
            yield from (((target.section, name, *key), text) for key, text in target.warnings())
            if target.model.open_axes and not target.keeps_open_axes:
                yield (target.section, name), f"`open_axes` is for ONNX artifacts, so {name} gets fixed shapes."


def target_class(section: str) -> type[Target[Any]]:
    """No step may import this: a declaration names all its target's steps, which would then be in each one's hash."""
    return target_module(section, "declaration").TARGET


@functools.cache
def file_model() -> type[BaseModel]:
    """`models`, one optional section for each folder under stages/targets/, `gates`, `export` and `report`."""

    def by_name(settings: Any, description: str | None, default: Any) -> tuple[Any, Any]:
        return validating(dict[Name, settings]), Field(default, description=description)

    sections: dict[str, Any] = {"models": by_name(Model, "The float models, and how to feed and score each.", ...)}
    for section in target_names():
        sections[section] = by_name(target_class(section).settings_class, target_class(section).__doc__, {})
    about_gates = "Bounds on each target's metrics, for `edgekiln check`."
    sections["gates"] = validating(dict[str, dict[str, Gate]]), Field({}, description=about_gates)
    sections["export"] = by_name(ExportSettings, "Targets whose export DVC keeps, for `dvc get`.", {})
    sections["report"] = validating(PageSettings), Field({}, validate_default=True, description="What the page shows.")
    return create_model("Params", __config__=STRICT, **sections)


def validate(document: Document) -> Params:
    """Reports every fault of the file in one error, each with its line."""
    try:
        sections = dict(file_model().model_validate(document.content))
    except ValidationError as error:
        raise _error(document, list(explain(error, file_model()))) from None
    models, gates, exports, page = (sections.pop(key) for key in ("models", "gates", "export", "report"))
    entries: Entries = {
        (section, name): settings
        for section in document.content
        for name, settings in sections.get(section, {}).items()
    }
    targets = {
        name: target_class(section)(section, name, settings, models[settings.model])
        for (section, name), settings in entries.items()
        if settings.model in models
    }
    params = Params(models, targets, gates, exports, page)
    problems = [
        *_name_clashes([("models", name) for name in models]),
        *_name_clashes(list(entries)),
        *_unknown_names(params, entries),
        *_misfits(params),
        *_missing_files(params, document.path.parent),
    ]
    if problems:
        raise _error(document, problems)
    return params


def _error(document: Document, problems: list[Finding]) -> UserError:
    return UserError(listing((f"{document.locate(key)}: {text}" for key, text in problems), 20, "\n       "))


def _name_clashes(keys: list[tuple[str, str]]) -> Iterator[Finding]:
    """Case is folded, since the names become folders, also on macOS."""
    first: dict[str, tuple[str, str]] = {}
    for key in keys:
        if (taken := first.setdefault(key[1].lower(), key)) != key:
            yield key, f"this name is taken by {'.'.join(taken)}. Rename one of them."


def _unknown_names(params: Params, entries: Entries) -> Iterator[Finding]:
    names = {name for _, name in entries}
    for section, by_target in (("gates", params.gates), ("export", params.exports)):
        for name in by_target:
            if name not in names:
                yield (section, name), f"there is no target of this name.{suggest(name, names)}"
    for key, settings in entries.items():
        if settings.model not in params.models:
            yield (*key, "model"), f"`models` has no {settings.model!r}.{suggest(settings.model, params.models)}"


def _misfits(params: Params) -> Iterator[Finding]:
    for name, target in params.targets.items():
        try:
            target.check()
        except KeyProblem as problem:
            yield (target.section, name, *problem.key), str(problem)
        try:
            check_gates(params.gates.get(name, {}), target)
        except KeyProblem as problem:
            yield ("gates", name, *problem.key), str(problem)


def _missing_files(params: Params, root: Path) -> Iterator[Finding]:
    # A clone that only gates or reports has pulled no data, and needs none.
    if not (root / "data").is_dir():
        return
    named: dict[Key, str] = {}
    for name, model in params.models.items():
        named |= {("models", name, *key): path for key, path in model.files().items()}
    for name, target in params.targets.items():
        named |= {(target.section, name, key): file.path for key, file in target.files().items()}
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


def measured(target: Target[Any], gated: Iterable[str] = ()) -> list[Metric]:
    """The metrics that this target gets under metrics/. Those of a `task.metric` are known only by their gates."""
    task, declared = target.model.task, target.metrics()
    taken = {name for metric in declared if not metric.gives_way for name in metric.names}
    names = (name.removeprefix("float_") for name in gated if task.metric and name.isidentifier() and name not in taken)
    own = [task.own_metric(name) for name in dict.fromkeys(names)]
    kept = (metric for metric in declared if all(metric.name != each.name for each in own))
    return [metric for metric in kept if target.model.labels or not metric.needs_labels] + own


def check_gates(gates: dict[str, Gate], target: Target[Any]) -> None:
    """Raises KeyProblem for a gate on a metric that this target never has."""
    for key, gate in gates.items():
        device, dot, name = key.rpartition(".")
        if dot and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]*", device):
            raise KeyProblem(key, "a gate on a device is LABEL.METRIC, such as pi5.latency_ms. A label has no '.'.")
        declared = on_devices(measured(target)) if dot else measured(target, gates)
        known = {each: metric for metric in declared for each in metric.names}
        if name not in known:
            needs_labels = any(name in metric.names for metric in target.metrics())
            hint = " It needs the model's `labels`; `agreement` does not." if needs_labels else suggest(name, known)
            where = " on a device" if dot else ""
            raise KeyProblem(key, f"this target has no metric {name!r}{where}.{hint} It has {', '.join(known)}.")
        if gate.max_drop is not None and f"float_{name}" not in known and known[name].of_float is None:
            raise KeyProblem((key, "max_drop"), f"there is no float {name} to drop from. Use `min` or `max`.")
