"""For any price of noise in time, the nodes that are best kept in float: the least `time + price * noise`.

Time and noise are both sums over nodes, and over the tensors between them. So the best choice is a minimum cut, with
the integer nodes on the source's side. It weighs whole regions, and not one layer at a time.
"""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

import onnx_ir as ir

from stages.lib.graph import layers
from stages.lib.graph.nodes import escapes, float_inputs, name_of
from stages.lib.int8.draft import Draft
from stages.lib.int8.parameters import ends_a_conv, gives_integers, rounded_tensors
from stages.lib.int8.sensitivity import Cause, Ledger

SOURCE, SINK = "source", "sink"
UNCUTTABLE = 1 << 200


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


@dataclass(frozen=True)
class Choice:
    integer: set[ir.Node]
    kept: list[ir.Node]
    """The nodes that could run in integers and do not, in the graph's order."""
    time: float
    """As a share of the float model's."""
    causes: dict[Cause, float]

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
    def __init__(self, draft: Draft, ledger: Ledger) -> None:
        self._draft, self.ledger = draft, ledger
        self.costs = draft.backend.costs(draft.model.graph)
        self._free = draft.integer_nodes()
        self._nodes = [node for node in draft.model.graph if node in self._free]
        self._tensors = rounded_tensors(draft.model.graph, self._free)
        self._by_price: dict[float, Choice] = {}
        self.everything = self.keeping(())

    def keeping(self, nodes: Collection[ir.Node]) -> Choice:
        integer = self._draft.integer_nodes([*map(name_of, nodes)])
        kept = [node for node in self._nodes if node not in integer]
        return Choice(integer, kept, self.costs.share(integer), self.ledger.causes(integer))

    def at(self, price: float) -> Choice:
        """The choice with the least `time + price * noise`."""
        if price not in self._by_price:
            floats = self._network(price * self.costs.float_time).sink_side()
            self._by_price[price] = self.keeping([node for node in self._nodes if node in floats])
        return self._by_price[price]

    @property
    def quickest(self) -> Choice:
        """A model that gains nowhere is still quantized, as was asked."""
        return self.at(0) if self.costs.knows_kernels and self.at(0).has_integer_layer else self.everything

    def _network(self, price: float) -> Network:
        network = Network()
        for node in self._nodes:
            gain = self.costs.gain(node) - round(price * self.ledger.of_weights(node))
            network.connect(SOURCE, node, gain)
            network.connect(node, SINK, -gain)
            self._tie(network, node)
        for value in self._tensors:
            writer: Hashable = value.producer() if gives_integers(value.producer(), self._free) else SINK
            readers = [node if node in self._free else SINK for node in value.consumers()] + [SINK] * escapes(value)
            noise, conversion = round(price * self.ledger.of_tensor(value)), self.costs.conversion(value)
            in_any_case = round(noise * self.ledger.new_share[value]) if writer != SINK else 0
            for reader in readers:
                if reader != SINK:
                    network.connect(reader, (value, "read as integers"), UNCUTTABLE)
                network.connect((value, "read as floats"), reader, UNCUTTABLE)
            network.connect((value, "read as integers"), writer, conversion + noise)
            if writer != SINK:
                network.connect(writer, (value, "read as floats"), conversion)
                network.connect(writer, SINK, in_any_case)
        return network

    def _tie(self, network: Network, node: ir.Node) -> None:
        """As `place` has it: a node other than a layer runs in integers only between two that do."""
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
