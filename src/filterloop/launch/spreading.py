"""Which nodes take a stage's processes."""

from collections.abc import Sequence
from itertools import count, islice

from filterloop.launch.protocol import Node


def room(node: Node, slots_each: int) -> float:
    return float("inf") if node.slots is None else node.slots // slots_each


def gather(nodes: Sequence[Node], processes: int) -> list[tuple[Node, int]]:
    """On as few nodes as have room, since the processes talk. By name, the order in which jobs take devices."""
    taken, left = {}, processes
    for node in sorted(nodes, key=lambda node: -(node.slots or 0)):
        taken[node.name] = min(left, node.slots or 0)
        left -= taken[node.name]
    unlimited = [node for node in nodes if node.slots is None]
    taken |= {node.name: len(range(place, left, len(unlimited))) for place, node in enumerate(unlimited)}
    return [(node, taken[node.name]) for node in sorted(nodes, key=lambda node: node.name) if taken[node.name]]


def scatter(nodes: Sequence[Node], jobs: int, slots_each: int) -> list[Node]:
    """The node of each job, taking turns. There must be room for all."""
    assert jobs <= sum(room(node, slots_each) for node in nodes)
    return list(islice((node for turn in count() for node in nodes if turn < room(node, slots_each)), jobs))
