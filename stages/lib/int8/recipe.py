"""A target's settings, as this stage reads them."""

from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from stages.lib.graph.walk import name_of


@dataclass(frozen=True)
class Recipe:
    mode: str = "static"
    method: str = "auto"
    format: str = "qdq"
    activations: str = "uint8"
    weights: str = "int8"
    per_channel: bool = True
    reduce_range: bool = False
    op_types: list[str] | None = None
    reach: dict[str, float] | None = None
    automatic: bool = True
    """Whether `keep_float` is, or lists, `auto`."""
    kept: frozenset[str] = field(default_factory=frozenset)
    """The nodes that `keep_float` names."""

    @classmethod
    def of(cls, settings: dict[str, Any], kept: set[str]) -> "Recipe":
        known = {key: value for key, value in settings.items() if key in cls.__dataclass_fields__}
        automatic = settings["keep_float"] == "auto" or "auto" in settings["keep_float"]
        return cls(**known, automatic=automatic, kept=frozenset(kept))

    def allows(self, op_type: str) -> bool:
        return self.op_types is None or op_type in self.op_types

    def exclusions(self, model: ir.Model) -> dict[str, str]:
        """The nodes that the user keeps in float, each with the reason."""
        reasons = {}
        for node in model.graph.all_nodes():
            if node.name in self.kept:
                reasons[name_of(node)] = "listed in keep_float"
            elif not self.allows(node.op_type):
                reasons[name_of(node)] = "not in op_types"
        return reasons
