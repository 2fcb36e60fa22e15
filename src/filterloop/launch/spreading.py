"""Which nodes take a stage's processes."""

from collections.abc import Sequence
from itertools import count, islice

from filterloop.launch.protocol import Node


def room(node: Node, slots_each: int) -> float:
    return float("inf") if node.slots is None else node.slots // slots_each


def gather(nodes: Sequence[Node], processes: int) -> list[tuple[Node, int]]:
    """On as few nodes as have room, since the processes talk. By name, the order in which jobs take devices."""
    if all(node.slots is None for node in nodes):
        taken = {node.name: len(range(place, processes, len(nodes))) for place, node in enumerate(nodes)}
    else:
        taken, left = {}, processes
        for node in sorted(nodes, key=lambda node: -room(node, 1)):
            taken[node.name] = int(min(left, room(node, 1)))
            left -= taken[node.name]
    return [(node, taken[node.name]) for node in sorted(nodes, key=lambda node: node.name) if taken[node.name]]


def scatter(nodes: Sequence[Node], jobs: int, slots_each: int) -> list[Node]:
    """The node of each job, taking turns. There must be room for all."""
    assert jobs <= sum(room(node, slots_each) for node in nodes)
    return list(islice((node for turn in count() for node in nodes if turn < room(node, slots_each)), jobs))
