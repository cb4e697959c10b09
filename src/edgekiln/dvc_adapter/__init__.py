"""All use of DVC's internals. They are no public interface, so pyproject.toml caps DVC's minor version.

Importing this takes most of a second, so commands import it only once they need it.
"""

from edgekiln.dvc_adapter.integrity import Integrity
from edgekiln.dvc_adapter.ledger import Ledger
from edgekiln.dvc_adapter.outputs import clear_all_outputs, put_back
from edgekiln.dvc_adapter.repository import Outcome, Repository, Stage, StageError, create_throwaway

__all__ = [
    "Integrity",
    "Ledger",
    "Outcome",
    "Repository",
    "Stage",
    "StageError",
    "clear_all_outputs",
    "create_throwaway",
    "put_back",
]
