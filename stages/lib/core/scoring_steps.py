"""The steps that score a target's predictor, for its declaration."""

from stages.lib.core.stage import Step


def scoring_steps(predict: Step | None = None) -> list[Step]:
    """If the predictor needs a toolchain of its own, `predict` is the step that runs it there."""
    if predict is None:
        return [Step("stages.lib.scoring.evaluate")]
    return [Step("stages.lib.scoring.feed"), predict, Step("stages.lib.scoring.score")]
