"""`python -m stages.tools.suggest FACTS` prints JSON. FACTS is a JSON object with the fields of `ModelFacts`."""

import inspect
import json
import math
import sys
from dataclasses import asdict
from typing import Any

from stages.lib.core.first_entry import ModelFacts
from stages.lib.core.metrics import AGREEMENT, SQNR
from stages.lib.core.plugins import target_names
from stages.lib.core.target import target_class
from stages.lib.core.task import task_class

# Starting points that a sound INT8 model meets and a broken one misses. The user is told to adjust them.
MAX_DROP = 2
MIN_AGREEMENT = 80
MIN_SQNR_DB = 15
# If 4% of the answers change, the 95% interval on a drop reaches this many points, over the root of the images.
CHANCE = 40


def suggestions(facts: ModelFacts) -> dict[str, Any]:
    return {"targets": {section: _target(section, facts) for section in target_names()}, "gate": _gate(facts)}


def _target(section: str, facts: ModelFacts) -> dict[str, Any]:
    target = target_class(section)
    entry = target.first_entry(facts)
    about = (inspect.getdoc(target) or "").partition("\n")[0]
    return asdict(entry) | {"suffix": entry.suffix or section, "about": about}


def _gate(facts: ModelFacts) -> dict[str, Any]:
    """On the most telling metric that can be measured. With no images, the model is scored on noise."""
    metrics = task_class(facts.task).metrics if facts.task and facts.has_samples else ()
    # On few images, chance moves a score further, and so does each single image.
    count = facts.scored or math.inf
    chance = max(round(CHANCE / math.sqrt(count)), math.ceil(100 / count))
    if facts.has_labels and (labelled := [metric for metric in metrics if metric.needs_labels]):
        return {labelled[0].name: {"max_drop": min(max(MAX_DROP, chance), 50)}}
    if any(metric.name == AGREEMENT.name for metric in metrics):
        return {AGREEMENT.name: {"min": max(min(MIN_AGREEMENT, 100 - 2 * chance), 50)}}
    if limited := [metric for metric in metrics if metric.poor_below is not None]:
        return {limited[0].name: {"min": limited[0].poor_below}}
    return {SQNR.name: {"min": MIN_SQNR_DB}}


if __name__ == "__main__":
    print(json.dumps(suggestions(ModelFacts(**json.loads(sys.argv[1])))))
