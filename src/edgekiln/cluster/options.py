"""What the user says about the cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ClusterOptions:
    address: str
    labels: Mapping[str, str] = field(default_factory=dict)
    """Only nodes with all of these labels get jobs."""
    wait: bool = False
    """Whether a job that no node can take waits for an autoscaler to add one."""
