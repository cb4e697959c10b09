"""What a task declares. Each stages/tasks/NAME/settings.py has a subclass of `Task`, under the name `TASK`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from stages.lib.declare.metrics import THRESHOLD, Metric
from stages.lib.declare.plugins import task_module
from stages.lib.declare.settings import Count, Expecting, Function, KeyProblem, Limits, Section, default_of, fields_of

LabelColumn = Annotated[Count | str | None, Expecting("a column's name, or its number from 1")]
# Of classes on a photo, both where a scorer paints them and where the report draws them.
CLASS_COLORS = ("#ffd23f", "#4cc9f0", "#ff8fa3", "#80ed99", "#c8a2ff", "#ffa552", "#f1f5f9", "#5eead4")
ORIENTED = "edgekiln does not score oriented boxes: compare the outputs with `task: {type: tensors}`, and no labels."


def is_background(name: str) -> bool:
    return bool(re.fullmatch(r"[\W_]*(back[ _]?ground|bg|bkg|no[ _-]?object)[\W_]*|\?\?\?", name, re.IGNORECASE))


class Task(Section):
    metrics: ClassVar[tuple[Metric, ...]] = ()
    """The most telling one first."""
    is_default: ClassVar[bool] = False
    """Whether a model with no `task` has this one."""
    label_keys: ClassVar[tuple[str, ...]] = ("label_offset", "classes", "match_classes")
    """The keys that reading the labels needs. A change to any other key does not rerun `plan`."""
    scoring_keys: ClassVar[tuple[str, ...]] = ()
    """The keys, such as thresholds, that only scoring uses. A change to one rebuilds no artifact."""
    lowest_score_key: ClassVar[str] = ""
    """The one of those under which a result is dropped, if there is any."""
    decodes_in_artifacts: ClassVar[bool] = False
    """Whether it has a module `graph_decoder`, for a target's `nms`."""
    one_more: ClassVar[str] = "If the first is a background, name it too."
    """What to do about a model that has one score more than it has names."""

    type: str
    """What the outputs mean."""
    outputs: list[str] | None = None
    """The outputs to decode, where the graph leaves a doubt."""
    function: Function | None = None
    """`FILE.py:NAME`: your own decoder."""
    metric: Function | None = None
    """`FILE.py:NAME`: your own figures for one image, which are averaged over the holdout."""
    lower_is_better: list[str] | None = None
    """Those of your own figures that are errors, for `max_drop` and `max_regression`."""
    label_offset: int = 0
    """Added to each class of CSV, folder and YOLO labels: -1 if they count from 1, 1 for a background class."""
    classes: Annotated[list[str], Limits(min_length=1)] | None = None
    """The model's class names, in its order. Labels that give names are matched with them. Absent: its metadata's."""
    match_classes: Literal["names", "order"] = "names"
    """With `order`, the labels' classes count in their own order, whatever the model calls them."""

    @property
    def background_at(self) -> str:
        """Which of the model's classes stands for no object: `first`, `last` or `none`."""
        return "none"

    @property
    def names(self) -> list[str]:
        """By the model's own numbers, so with a background that comes first, even if `classes` leaves it out."""
        names = self.classes or []
        return (
            ["background", *names] if names and self.background_at == "first" and not is_background(names[0]) else names
        )

    def names_or(self, of_labels: Mapping[str, str] | None) -> list[str]:
        """Its own, or else the labels', which are given by their class's number."""
        known = {int(index): name for index, name in (of_labels or {}).items()}
        return self.names or [known.get(index, f"class {index}") for index in range(max(known, default=-1) + 1)]

    @property
    def score(self) -> Metric:
        """The first metric in which more is better, by which the float model's settings are judged."""
        return next(metric for metric in self.metrics if not metric.lower_is_better)

    def validate(self) -> None:
        if self.outputs is not None and not 0 < len(set(self.outputs)) == len(self.outputs):
            raise KeyProblem("outputs", "name at least one output, and each only once.")

    def takes_labels(self) -> bool:
        return any(metric.needs_labels for metric in self.metrics)

    def own_metric(self, name: str) -> Metric:
        """The declaration of a figure that the user's `metric` function gives."""
        is_error = name in (self.lower_is_better or ())
        return Metric(
            name=name,
            title=name,
            digits=4,
            lower_is_better=is_error,
            measured_on_float=True,
            in_summary=True,
            is_own=True,
        )

    def in_effect(self) -> dict[str, Any]:
        """For an export's manifest: the keys that apply, with what an absent one means spelt out."""
        return self.to_json()

    def shipped(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        """`in_effect`, with the threshold that scoring found in place of the low one that it needs for its curves."""
        key, settings = self.lowest_score_key, self.in_effect()
        if (
            THRESHOLD in self.metrics
            and THRESHOLD.name in scores
            and settings[key] <= default_of(fields_of(type(self))[key])
        ):
            settings[key] = scores[THRESHOLD.name]
        return settings

    def for_labels(self) -> dict[str, Any]:
        return self.to_json("type", *self.label_keys)

    def for_building(self) -> dict[str, Any] | None:
        """The task as a recipe may see it: with default thresholds, and not at all if the user's code decodes."""
        if self.function:
            return None
        fields = fields_of(type(self))
        unused = (*self.label_keys, *self.scoring_keys, "metric", "lower_is_better")
        return self.to_json() | {name: default_of(fields[name]) for name in unused}


def task_class(task_type: str) -> type[Task]:
    return task_module(task_type, "settings").TASK


def load_task(values: Mapping[str, Any]) -> Task:
    """From a job file."""
    return task_class(values["type"]).from_json(values)


def make_task(values: Mapping[str, Any]) -> Task:
    """From the keys that differ from their defaults."""
    return task_class(values["type"])(**values)
