"""The minimum cut of a directed graph, by Dinic's algorithm. Capacities are integers, so the result is exact."""

from collections.abc import Hashable

SOURCE, SINK = "source", "sink"
UNCUTTABLE = 1 << 200


class Network:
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
