"""What the recipe is told: the user's settings, and the back end that will run its result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph.builder import Editor, Watch
from stages.lib.graph.nodes import name_of
from stages.lib.int8.calibration import Calibration, Channels
from stages.lib.int8.costs import Costs
from stages.lib.int8.parameters import QuantParams, Rounded
from stages.lib.int8.settings import RecipeSettings
from stages.lib.rewrite.passes import Pass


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


class Drafting(Editor):
    """What a back end's passes over the float graph work on."""

    def __init__(
        self, model: ir.Model, recipe: Recipe, calibration: Calibration, backend: "Backend", watch: Watch | None = None
    ) -> None:
        self.reasons = recipe.exclusions(model)
        """Why nodes stay float, by name. They are frozen."""
        super().__init__(model, self.reasons, watch)
        self.recipe, self.calibration, self.backend = recipe, calibration, backend
        self.channels: dict[ir.Value, Channels] = {}
        """Of the layers' inputs, once `equalize` has measured them."""

    def keep_float(self, reasons: Mapping[str, str]) -> None:
        self.reasons = {**reasons, **self.reasons}
        self.frozen.update(reasons)


@dataclass(frozen=True)
class Plan:
    """How each node and tensor of the rewritten float graph is quantized."""

    integer: set[ir.Node]
    params_of: dict[ir.Value, QuantParams]
    weights: dict[ir.Node, Rounded]
    """A layer that is here but not in `integer` runs in float, with its weights stored in 8 bits."""


class Finishing(Editor):
    """What a back end's passes over the QDQ graph work on. Nodes are given by name."""

    def __init__(
        self,
        model: ir.Model,
        recipe: Recipe,
        floats: Collection[str],
        integer: Collection[str] = (),
        halved: Collection[str] = (),
        watch: Watch | None = None,
    ) -> None:
        super().__init__(model, {*recipe.exclusions(model), *integer}, watch)
        self.recipe, self.floats, self.integer = recipe, set(floats), set(integer)
        self.halved = set(halved)
        """The float layers whose weights may be stored in fp16."""


@dataclass(frozen=True)
class Backend:
    """All that the recipe knows of a runtime. Each target has its own."""

    passes: Sequence[Pass[Drafting]]
    """They bring the float graph into the forms that its integer kernels run best."""
    costs: Callable[[ir.Graph], Costs]
    writer: Callable[[Finishing, ir.Model, Plan], None]
    """Turns a copy of the float graph into the QDQ graph that is simulated."""
    finishing: Sequence[Pass[Finishing]] = ()
    """They turn that into the one that is saved."""
    rounds_results: bool = True
    """Whether an integer Conv must round its result. If not, only what layers read is rounded."""
    adds_pairs: bool = True
    """Whether its x86 kernels add pairs of products in 16 bits, so that pairs of weights must be limited."""
    needs_7_bits: Callable[[ir.Node], bool] = lambda node: False
    """Whether it adds other pairs of a layer's products than those that are limited."""
    takes_unsigned_weights: bool = False
    """Whether a layer's weights may be uint8, for which it adds no pairs."""
    lowest_weight: int = -128
    all_integer: bool = False
    """Whether every layer that has an integer form must take it. Repairs then only rescale."""
    scales_anywhere: bool = False
    """Whether it scales each channel for nothing as it rounds, after any activation."""
    stores_8_bits: Callable[[ir.Node], bool] = lambda node: True
    """Whether a float layer is as quick if its weights are stored in 8 bits."""
