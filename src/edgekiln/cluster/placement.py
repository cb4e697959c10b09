"""A job's needs as Ray resources and labels, and what is missing if no node has them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from edgekiln import environment
from edgekiln.console import human_size
from edgekiln.run.job import Job

TIMING_LABEL = "timing"


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    resources: Mapping[str, float]
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Demand:
    cpus: float = 1
    gpus: int = 0
    memory: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)

    def ray_options(self) -> dict[str, Any]:
        memory = self.memory or None
        return {"num_cpus": self.cpus, "num_gpus": self.gpus, "memory": memory, "label_selector": dict(self.labels)}

    def conditions(self) -> dict[str, Callable[[Node], bool]]:
        """What a node must have, in words, and how to tell."""

        def at_least(resource: str, amount: float) -> Callable[[Node], bool]:
            return lambda node: node.resources.get(resource, 0) >= amount

        def labelled(key: str, value: str) -> Callable[[Node], bool]:
            return lambda node: node.labels.get(key) == value

        return {
            "a CPU for jobs": at_least("CPU", self.cpus),
            **({"a GPU": at_least("GPU", self.gpus)} if self.gpus else {}),
            **({f"{human_size(self.memory)} of memory": at_least("memory", self.memory)} if self.memory else {}),
            **{f"the label {key}={value}": labelled(key, value) for key, value in self.labels.items()},
        }

    def fits(self, node: Node) -> bool:
        return all(holds(node) for holds in self.conditions().values())


def live_nodes() -> list[Node]:
    import ray

    alive = (node for node in ray.nodes() if node["Alive"])
    return [Node(node["NodeID"], node["NodeName"], node["Resources"], node["Labels"]) for node in alive]


def demand_of(job: Job, labels: Mapping[str, str], nodes: Sequence[Node]) -> Demand:
    """A timed job asks for as many CPUs as its largest possible node has, so that Ray runs nothing beside it."""
    memory = environment.size("EDGEKILN_MEMORY", "0")
    gpus, labels = int(job.needs.gpu), {**labels, **dict.fromkeys(sdk_labels(job), "true")}
    if not job.needs.quiet:
        return Demand(1, gpus, memory, labels)
    if any(map(Demand(1, gpus, memory, for_timing := {**labels, TIMING_LABEL: "true"}).fits, nodes)):
        labels = for_timing
    possible = filter(Demand(1, gpus, memory, labels).fits, nodes)
    return Demand(max((node.resources["CPU"] for node in possible), default=1), gpus, memory, labels)


def sdk_labels(job: Job) -> dict[str, str]:
    """The label of each licensed SDK that the job needs, and what a node with that label must have."""
    found = {}
    for sdk in (step.toolchain.sdk or {} for step in job.steps):
        if image := sdk.get("image"):
            found[f"sdk-{image.removeprefix('sha256:')[:12]}"] = f"the image {image}"
        elif sdk.get("wheel") and sdk.get("sha256"):
            name = sdk["wheel"].partition("/")[2]
            found[f"sdk-{sdk['sha256'][:12]}"] = f"{name} in the folder that EDGEKILN_VENDOR names"
    return found


def what_is_missing(job: Job, demand: Demand, nodes: Sequence[Node]) -> str | None:
    """A sentence or two, unless a node can take the job."""
    if any(map(demand.fits, nodes)):
        return None
    conditions = demand.conditions()
    absent = [words for words, holds in conditions.items() if not any(map(holds, nodes))]
    text = f"No node has {' or '.join(absent)}." if absent else f"No one node has {' and '.join(conditions)}."
    for label, holding in sdk_labels(job).items():
        if f"the label {label}=true" in absent:
            text += f" Start a worker that has {holding}, with `--labels {label}=true`."
    return text
