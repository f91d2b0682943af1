"""The cluster's nodes, and placing work on one."""

from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_MOST_WAITING_CALLS = 100_000


def actor_class(kind: type, *, cpus: int) -> Any:
    """Its actors take many calls at once, and end with the driver."""
    remote: Any = ray.remote
    return remote(num_cpus=cpus, max_concurrency=_MOST_WAITING_CALLS, enable_task_events=False)(kind)


def cluster_cpus() -> int:
    resources: Any = ray.cluster_resources
    return int(resources().get("CPU", 0))


def nodes_with_cpus() -> dict[str, str]:
    """The address of each, by id."""
    nodes: Any = ray.nodes
    alive = (each for each in nodes() if each["Alive"] and each["Resources"].get("CPU"))
    return {each["NodeID"]: each["NodeManagerAddress"] for each in alive}


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)
