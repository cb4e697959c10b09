"""A recipe: its settings, and the nodes of one graph that they keep in float."""

from collections.abc import Collection

import onnx_ir as ir

from stages.lib.graph.walk import name_of
from stages.lib.int8.settings import RecipeSettings


class Recipe(RecipeSettings):
    kept: frozenset[str] = frozenset()
    """The nodes that `keep_float` names."""

    @classmethod
    def from_settings(cls, settings: RecipeSettings, kept: Collection[str]) -> "Recipe":
        return cls(**{key: getattr(settings, key) for key in RecipeSettings().to_json()}, kept=frozenset(kept))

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
