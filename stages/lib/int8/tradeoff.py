"""For any price of noise in time, the nodes that are best kept in float: the least `time + price * noise`.

Time and noise are both sums over nodes, and over the tensors between them. So the best choice is a minimum cut, with
the integer nodes on the source's side. It weighs whole regions, and not one layer at a time.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import escapes, float_inputs, name_of
from stages.lib.int8.draft import Draft
from stages.lib.int8.parameters import ends_a_conv, gives_integers, rounded_tensors
from stages.lib.int8.sensitivity import Cause, Ledger
from stages.lib.int8.spans import is_in_gate

SOURCE, SINK = "source", "sink"
UNCUTTABLE = 1 << 200
_MOST_PARTS = 16


class Network:
    """A directed graph and its minimum cut, by Dinic's algorithm. Capacities are integers, so the result is exact."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {SOURCE: 0, SINK: 1}
        self._leaving: list[list[int]] = [[], []]
        # Edge `e ^ 1` is the way back along edge `e`.
        self._heads: list[int] = []
        self._room: list[int] = []

    def connect(self, tail: Hashable, head: Hashable, capacity: int) -> None:
        """It costs `capacity` to leave `tail` on the source's side with `head` on the sink's."""
        if capacity <= 0:
            return
        for end in (tail, head):
            if self._numbers.setdefault(end, len(self._numbers)) == len(self._leaving):
                self._leaving.append([])
        for start, end, room in ((tail, head, capacity), (head, tail, 0)):
            self._leaving[self._numbers[start]].append(len(self._heads))
            self._heads.append(self._numbers[end])
            self._room.append(room)

    def sink_side(self) -> set[Hashable]:
        """Of all minimum cuts, that with the fewest vertices on this side."""
        while (distances := self._distances_to_sink())[0] >= 0:
            self._saturate(distances)
        return {vertex for vertex, number in self._numbers.items() if distances[number] >= 0}

    def _distances_to_sink(self) -> list[int]:
        distances, reached = [-1] * len(self._leaving), [1]
        distances[1] = 0
        for vertex in reached:
            for edge in self._leaving[vertex]:
                if self._room[edge ^ 1] and distances[other := self._heads[edge]] < 0:
                    distances[other] = distances[vertex] + 1
                    reached.append(other)
        return distances

    def _saturate(self, distances: list[int]) -> None:
        """Fills every shortest path from the source to the sink."""
        heads, room = self._heads, self._room
        untried = [list(edges) for edges in self._leaving]
        path: list[int] = []
        while path or untried[0]:
            vertex = heads[path[-1]] if path else 0
            if vertex == 1:
                flow = min(room[edge] for edge in path)
                for edge in path:
                    room[edge] -= flow
                    room[edge ^ 1] += flow
                del path[next(index for index, edge in enumerate(path) if not room[edge]) :]
            elif not untried[vertex]:
                untried[heads[path.pop() ^ 1]].pop()
            elif room[edge := untried[vertex][-1]] and distances[heads[edge]] == distances[vertex] - 1:
                path.append(edge)
            else:
                untried[vertex].pop()


@dataclass(frozen=True, eq=False)
class Offer:
    """A repair that would take some time, in nanoseconds, and leave only a share of some tensors' noise."""

    nodes: Sequence[ir.Node]
    """The time is spent if any of these runs in integers."""
    time: int
    shares: Mapping[ir.Value, float]


def _shares_left(offers: Sequence[Offer]) -> dict[Cause, float]:
    """Offers that share a tensor each take the noise of other channels away."""
    left: dict[Cause, float] = {}
    for offer in offers:
        for value, share in offer.shares.items():
            left[value] = max(left.get(value, 1) + share - 1, 0)
    return left


@dataclass(frozen=True)
class Choice:
    integer: set[ir.Node]
    kept: list[ir.Node]
    """The nodes that could run in integers and do not, in the graph's order."""
    time: float
    """As a share of the float model's."""
    causes: dict[Cause, float]
    price: float = 0
    taken: Sequence[Offer] = ()

    @property
    def noise(self) -> float:
        return sum(self.causes.values())

    @property
    def names(self) -> list[str]:
        return [*map(name_of, self.kept)]

    @property
    def has_integer_layer(self) -> bool:
        return any(map(layers.has_weights, self.integer))


class Tradeoff:
    def __init__(self, draft: Draft, ledger: Ledger, offers: Sequence[Offer] = ()) -> None:
        self._draft, self.ledger, self._offers = draft, ledger, offers
        self.costs = draft.backend.costs(draft.model.graph)
        self._free = draft.integer_nodes()
        self._nodes = [node for node in draft.model.graph if node in self._free]
        self._tensors = rounded_tensors(draft.model.graph, self._free)
        self._by_price: dict[float, Choice] = {}
        self.everything = self.keeping(())

    def keeping(self, nodes: Collection[ir.Node], price: float = 0, offers: Sequence[Offer] = ()) -> Choice:
        integer = self._draft.integer_nodes([*map(name_of, nodes)])
        kept = [node for node in self._nodes if node not in integer]
        taken = [offer for offer in offers if not integer.isdisjoint(offer.nodes)]
        time = self.costs.share(integer) + sum(offer.time for offer in taken) / self.costs.float_time
        shares = _shares_left(taken)
        causes = {cause: noise * shares.get(cause, 1) for cause, noise in self.ledger.causes(integer).items()}
        return Choice(integer, kept, time, causes, price, taken)

    def at(self, price: float) -> Choice:
        """The choice with the least `time + price * noise`."""
        if price not in self._by_price:
            in_time, offers = price * self.costs.float_time, self._worthwhile(price)
            floats = () if self._draft.backend.all_integer else self._network(in_time, offers).sink_side()
            choice = self.keeping([node for node in self._nodes if node in floats], price, offers)
            found = [choice] if choice.has_integer_layer else self._single_layers or [choice]
            # The cut does not know all of `place`, so what another price gave may be better at this one.
            best = min([*found, *self._by_price.values()], key=lambda each: each.time + price * each.noise)
            self._by_price[price] = replace(best, price=price)
        return self._by_price[price]

    def between(self, looser: Choice, stricter: Choice) -> list[Choice]:
        """A small step in price can move a long region. These move only its first or its last part."""
        moved = [node for node in stricter.kept if node in looser.integer]
        starts = [
            index for index, node in enumerate(moved) if index and layers.has_weights(node) and not is_in_gate(node)
        ]
        parts = (part for start in starts[:: len(starts) // _MOST_PARTS + 1] for part in (moved[:start], moved[start:]))
        both = [node for node in looser.kept if node not in stricter.integer]
        offers = self._worthwhile(stricter.price)
        return [self.keeping([*both, *part], stricter.price, offers) for part in parts]

    def _worthwhile(self, price: float) -> list[Offer]:
        return [offer for offer in self._offers if price * self.costs.float_time * self._spared_by(offer) > offer.time]

    def _spared_by(self, offer: Offer) -> float:
        return sum(self.everything.causes.get(value, 0) * (1 - share) for value, share in offer.shares.items())

    @cached_property
    def _single_layers(self) -> list[Choice]:
        """A model that gains nowhere, or bears no rounding, still gets the integer layer that costs least."""
        weighted = [node for node in self._nodes if layers.has_weights(node)]
        return [self.keeping([other for other in weighted if other is not node]) for node in weighted]

    @property
    def quickest(self) -> Choice:
        return self.at(0) if self.costs.knows_kernels else self.everything

    def _network(self, price: float, offers: Sequence[Offer]) -> Network:
        network = Network()
        for offer in offers:
            network.connect(offer, SINK, offer.time)
            for node in (node for node in offer.nodes if node in self._free):
                network.connect(node, offer, UNCUTTABLE)
        shares = _shares_left(offers)
        for node in self._nodes:
            gain = self.costs.gain(node) - round(price * self.ledger.of_weights(node))
            network.connect(SOURCE, node, gain)
            network.connect(node, SINK, -gain)
            self._tie(network, node)
        for value in self._tensors:
            writer: Hashable = value.producer() if gives_integers(value.producer(), self._free) else SINK
            readers = [node if node in self._free else SINK for node in value.consumers()] + [SINK] * escapes(value)
            as_integers, as_floats = (value, "read as integers"), (value, "read as floats")
            for reader in readers:
                if reader != SINK:
                    network.connect(reader, as_integers, UNCUTTABLE)
                network.connect(as_floats, reader, UNCUTTABLE)
            noise = round(price * self.ledger.of_tensor(value) * shares.get(value, 1))
            if writer != SINK:
                network.connect(writer, as_floats, self.costs.conversion(value, "dequantize"))
                anew = round(noise * self.ledger.new_share[value])
                network.connect(writer if self.ledger.rounds_results else as_integers, SINK, anew)
                noise -= 0 if self.ledger.rounds_results else anew
            network.connect(as_integers, writer, self.costs.conversion(value, "quantize") + noise)
        return network

    def _tie(self, network: Network, node: ir.Node) -> None:
        """As `place` has it: a node other than a layer runs in integers only between two that do."""
        if is_in_gate(node):
            for other in (other for other in node.successors() if other in self._free):
                network.connect(node, other, UNCUTTABLE)
                network.connect(other, node, UNCUTTABLE)
        if layers.has_weights(node):
            return
        before = [*{value.producer() for value in float_inputs(node) if gives_integers(value.producer(), self._free)}]
        after = [other for other in node.successors() if other in self._free]
        if len(before) == 1:
            network.connect(node, before[0], UNCUTTABLE)
        if ends_a_conv(node):
            network.connect(before[0], node, UNCUTTABLE)
        elif len(after) == 1:
            network.connect(node, after[0], UNCUTTABLE)


def regions(nodes: list[ir.Node]) -> list[list[ir.Node]]:
    """The connected groups among these nodes."""
    left, found = dict.fromkeys(nodes), []
    while left:
        region = [next(iter(left))]
        del left[region[0]]
        for node in region:
            for other in (*node.predecessors(), *node.successors()):
                if other in left:
                    del left[other]
                    region.append(other)
        found.append(region)
    return found


def causes_around(region: Collection[ir.Node], before: Choice, after: Choice) -> dict[Cause, float]:
    """The roundings at these nodes that `after` is rid of."""
    near = (cause for node in region for cause in (node, *float_inputs(node), *node.outputs))
    return {cause: before.causes[cause] for cause in near if cause in before.causes and cause not in after.causes}
