"""The files that come with this edgekiln: its pipeline, and the templates for a new project."""

from pathlib import Path

PACKAGE = Path(__file__).parent


def pipeline_root() -> Path:
    """The folder with dvc.yaml, stages/ and docker/. In an editable install, that is the checkout."""
    installed = PACKAGE / "pipeline"
    return installed if installed.is_dir() else PACKAGE.parents[1]


def template(name: str) -> str:
    return (PACKAGE / "templates" / name).read_text(encoding="utf-8")
