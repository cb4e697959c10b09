"""The `report` section."""

from stages.lib.declare.settings import Section
from stages.verdict.settings import VerdictSettings


class PageSettings(Section):
    images: bool | None = None
    """Whether the holdout's pictures are shown. Absent: they are in index.html, but not in shared.html."""


class ReportSettings(VerdictSettings):
    page: PageSettings
