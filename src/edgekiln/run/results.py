"""The table at the end of a build."""

from collections.abc import Sequence
from pathlib import Path

from edgekiln.console import say
from edgekiln.errors import UserError
from edgekiln.review import gather, tables


def print_results(project: Path, names: Sequence[str] | None = None) -> None:
    """A verdict never fails a build, and neither does the lack of one."""
    try:
        gather.require_verdict(project)
    except UserError as error:
        return say(f"warning: {error}")
    review = gather.review_after_build(project)
    tables.print_after_build(review if names is None else gather.only(review, names))
