"""Has the pipeline compare builds sample by sample. Their results are in DVC, under a hash in their metrics."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from edgekiln.errors import UserError
from edgekiln.files import content_of
from edgekiln.records import md5
from edgekiln.run.step import ask_pipeline

Figures = dict[str, dict[str, Any]]
"""By metric: the fields of the pipeline's `Paired`."""


def results_file(root: Path, target: str) -> Path:
    return root / "build/results" / target / "samples.json"


def paired(project: Path, pairs: Sequence[tuple[Path, Path, Collection[str]]]) -> list[Figures]:
    """For each earlier file, later file and names of metrics."""
    asked = json.dumps([(str(then), str(now), sorted(names)) for then, now, names in pairs])
    return list(json.loads(ask_pipeline(project, "stages.verdict.paired", text=asked))) if pairs else []


def pair_with_bases(
    project: Path,
    root: Path,
    bases: dict[str, dict[str, Any]],
    now: Mapping[str, Mapping[str, Any]],
    gates: Mapping[str, Any],
) -> None:
    """Gives each base its `paired` figures, or the reason that it is `unpaired`. `root` holds today's build."""
    ids = {}
    for name, base in bases.items():
        both = [str(side.get("results_id")) for side in (base["metrics"] or base["sibling"], now[name])]
        if all(re.fullmatch("[0-9a-f]{32}", each) for each in both) and both[0] != both[1]:
            ids[name] = both
    at_hand = (results_file(root, name) for name in ids)
    files = {md5(content): file for file in at_hand if (content := content_of(file))}
    trouble = ""
    if missing := {each for both in ids.values() for each in both} - files.keys():
        from edgekiln.dvc_adapter import Repository

        try:
            with Repository.opened(project) as repository:
                found, trouble = repository.objects(missing)
                files |= found
        except UserError as error:
            trouble = str(error)
    pairs = {}
    for name, (then, today) in ids.items():
        if then in files and today in files:
            is_own = bool(bases[name]["metrics"])
            wanted = {key for key in now[name] if key.startswith("float_") != is_own} | {*gates.get(name, ())}
            pairs[name] = files[then], files[today], wanted
        else:
            lacking = "its own" if then in files else f"{bases[name]['revision']}'s"
            bases[name]["unpaired"] = (
                f"{lacking} results for each sample are not in DVC's cache, and {trouble.rstrip('.')}. "
                "Run `dvc push` where that was built, or build it again here."
            )
    for name, figures in zip(pairs, paired(project, [*pairs.values()]), strict=True):
        bases[name]["paired"] = figures
