"""Cuts a conversation about a large graph down to a small part of it, which is quick to replay."""

from dataclasses import replace

from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.graph.calls import Shown, content_of
from afterrun.replay.simulators.graph.settings import Shape

_MAX_NODES = 50
_NODES_OF_A_LARGE_RESULT = 15


def trimmed(calls: list[ToolCall], shape: Shape, wrappers: dict[str, str]) -> list[ToolCall]:
    """Return the calls as they would be on some of the nodes, with the edges between those.

    It keeps the nodes that the calls name, their neighbours, and all nodes of the small results.
    """
    contents = [content_of(call, wrappers.get(call.name, "")) for call in calls]
    results = [Shown.of(content, shape) for content in contents]
    if all(len(shown.nodes) <= _MAX_NODES for shown in results):
        return calls
    named = {as_text(leaf) for call in calls for leaf in leaves(call.arguments)}
    kept = set(named)
    for shown in results:
        is_small = len(shown.nodes) <= _MAX_NODES
        keys = {*map(shape.key_of, shown.nodes[: None if is_small else _NODES_OF_A_LARGE_RESULT])}
        near = (ends for ends in map(shape.ends, shown.edges) if is_small or named & {*ends})
        kept |= keys | {end for ends in near for end in ends}

    def is_kept(item: Json) -> bool:
        if not isinstance(item, dict):
            return True
        if shape.source in item and shape.target in item:
            return kept.issuperset(shape.ends(item))
        return shape.key not in item or shape.key_of(item) in kept

    def cut(value: Json) -> Json:
        if isinstance(value, dict):
            return {name: cut(inner) for name, inner in value.items()}
        return list(filter(is_kept, value)) if isinstance(value, list) else value

    return [
        replace(call, result=cut(content)) if len(shown.nodes) > _MAX_NODES else call
        for call, content, shown in zip(calls, contents, results, strict=True)
    ]
