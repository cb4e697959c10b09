"""The combinations that KEY=A,B arguments ask for, and params.yaml as it would be with each."""

import itertools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, YAMLError

from edgekiln.errors import UserError, did_you_mean
from edgekiln.project.params_text import Key, changed, flow
from edgekiln.run.configure import Config

MOST_COMBINATIONS = 64


@dataclass(frozen=True)
class Combination:
    number: int
    settings: dict[str, Any]
    """By the key as it was typed."""
    edits: dict[Key, Any]
    """The same, by the way to each in params.yaml."""

    def __str__(self) -> str:
        return " ".join(f"{key}={flow(value)}" for key, value in self.settings.items())

    def applied_to(self, params: dict[str, Any]) -> dict[str, Any]:
        for key, value in self.edits.items():
            params = changed(params, key, value)
        return params


def combinations(config: Config, name: str, arguments: Sequence[str]) -> list[Combination]:
    target, choices = config.targets[name], dict[str, list[Any]]()
    of_model = config.declared(target["model"])["keys"]
    for key, values in map(_parsed, arguments):
        if key.partition(".")[0] not in (*target["keys"], *of_model):
            near = [each for each in of_model if each.endswith(f".{key}")]
            hint = did_you_mean(
                near[0] if near else key, near or {*target["keys"], *(each for each in of_model if "." not in each)}
            )
            raise UserError(f"neither {name} nor its model has a key {key!r}. {hint}")
        if clash := next(
            (other for other in choices if f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.")), None
        ):
            raise UserError(f"{key} and {clash} set the same thing. Give one of them, with all its values.")
        choices[key] = values
    if (count := math.prod(map(len, choices.values()))) > MOST_COMBINATIONS:
        raise UserError(
            f"that is {count:,} combinations, and a sweep takes {MOST_COMBINATIONS} at most. Sweep fewer keys at once."
        )
    found = []
    for number, picked in enumerate(itertools.product(*choices.values()), 1):
        settings = dict(zip(choices, picked, strict=True))
        owners = (target["section"], name), ("models", str(settings.get("model", target["model"])))
        edits = {
            (*owners[key.partition(".")[0] not in target["keys"]], *key.split(".")): value
            for key, value in settings.items()
        }
        found.append(Combination(number, settings, edits))
    return found


def _parsed(argument: str) -> tuple[str, list[Any]]:
    key, _, text = argument.partition("=")
    try:
        values = json.loads(json.dumps(YAML(typ="safe", pure=True).load(f"[{text}]"), default=str))
    except (YAMLError, ValueError, TypeError, RecursionError):
        values = []
    if not (values and isinstance(values, list) and all(key.split("."))):
        raise UserError(
            f"expected KEY=A,B with values as in params.yaml, such as method=auto,minmax or 'keep_float=auto,[]', "
            f"not {argument!r}."
        )
    return key, [*{json.dumps(value): value for value in values}.values()]
