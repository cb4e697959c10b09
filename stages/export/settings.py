"""The `export` section of params.yaml, and what an export's job is given."""

from typing import Any

from stages.lib.declare.settings import Section


class ExportSettings(Section):
    """Targets whose export is kept in DVC, as `build/exports/NAME`, so that `dvc get` can fetch it."""

    with_float: bool = False
    """Also include the float model, which `run.py --time` then times beside the artifact."""


class ExportJob(Section):
    with_float: bool
    with_holdout: bool
    judging: dict[str, Any]
    """The `VerdictSettings` of this target."""
    verdict: dict[str, Any] | None
    """As a command has just given it. None: the step asks for it."""
    forced: bool
    title: str
    details: list[str]
    caveat: str
    caveat_when: dict[str, Any]
    toolchain: str | None
    """The one in which the steps before the export's own have run the predictor. None: that step runs it."""
    code: list[str]
    """The pipeline's files that run.py may import."""
    predictor_code: list[str]
    """Those that the target's predictor imports, which decide the packages that it needs."""
    task_code: list[str]
