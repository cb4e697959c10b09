"""Which stages a list of names asks for."""

from collections.abc import Sequence

from edgekiln.dvc_adapter import Stage
from edgekiln.errors import UserError, did_you_mean

MODEL_STAGES = ("plan", "prepare", "check-float", "calibrate")


def select(stages: list[Stage], names: Sequence[str]) -> list[Stage]:
    """A name is a target, or else a model (all its targets), or else a stage as DVC names it."""
    if not names:
        return stages
    chosen = {stage for name in names for stage in _named(stages, name)}
    return [stage for stage in stages if stage in chosen]


def _named(stages: list[Stage], name: str) -> list[Stage]:
    own = [stage for stage in stages if stage.label.partition("@")[2] == name]
    if of_target := [stage for stage in own if stage.label.partition("@")[0] not in MODEL_STAGES]:
        return of_target
    if own:
        dependents = {dependent for stage in own for dependent in stage.dependents}
        return own + [stage for stage in stages if stage in dependents and "@" in stage.label]
    if by_stage := [stage for stage in stages if name in (stage.label, stage.label.partition("@")[0])]:
        return by_stage
    known = {stage.label.partition("@")[2] or stage.label for stage in stages}
    raise UserError(f"there is no target, model or stage {name!r}. {did_you_mean(name, known)}")
