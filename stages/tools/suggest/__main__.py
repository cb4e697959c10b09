"""`python -m stages.tools.suggest FACTS` prints JSON. FACTS is a JSON object with the fields of `ModelFacts`."""

import inspect
import json
import math
import sys
from dataclasses import asdict
from typing import Any

from stages.lib.declare.metrics import AGREEMENT, SQNR
from stages.lib.declare.notices import sampling_margin
from stages.lib.declare.plugins import target_module, target_names
from stages.lib.declare.target import ModelFacts
from stages.lib.declare.task import task_class

# If 4% of the answers change, the 95% interval on a drop reaches this many points, over the root of the images.
CHANCE = 40
# With fewer images than these, chance hides over five points of a score, or decides a figure in decibels.
ENOUGH_FOR_SCORES, ENOUGH_FOR_DECIBELS = 64, 8


def suggestions(facts: ModelFacts) -> dict[str, Any]:
    return {
        "targets": {section: _target(section, facts) for section in target_names()},
        "gate": _gate(facts),
        "warning": _too_small(facts),
    }


def _target(section: str, facts: ModelFacts) -> dict[str, Any]:
    target = target_module(section, "declaration").TARGET
    entry = target.first_entry(facts)
    about = (inspect.getdoc(target) or "").partition("\n")[0]
    return asdict(entry) | {"suffix": entry.suffix or section, "about": about}


def _gate(facts: ModelFacts) -> dict[str, Any]:
    """An example. A real one would add nothing: the verdict already fails a loss that the holdout can resolve."""
    metrics = task_class(facts.task).metrics if facts.task else ()
    main = next((metric for metric in metrics if facts.has_labels or not metric.needs_labels), SQNR)
    return {main.name: {"max_drop": 3} if main.needs_labels else {"min": main.poor_below}}


def _too_small(facts: ModelFacts) -> str | None:
    if not facts.has_samples:
        return "with no images, artifacts are scored on noise, and `edgekiln check` fails them. Set `holdout`."
    has_scores = any(metric.name == AGREEMENT.name for metric in (task_class(facts.task).metrics if facts.task else ()))
    if not facts.scored or facts.scored >= (ENOUGH_FOR_SCORES if has_scores else ENOUGH_FOR_DECIBELS):
        return None
    points = max(CHANCE / math.sqrt(facts.scored), sampling_margin(100, facts.scored))
    hidden = f"a loss of about {points:.0f} points" if has_scores else "a loss on other images"
    return (
        f"a holdout of {facts.scored} image(s) is too small to judge an artifact: {hidden} can pass unseen. "
        "A few hundred images are better."
    )


if __name__ == "__main__":
    print(json.dumps(suggestions(ModelFacts(**json.loads(sys.argv[1])))))
