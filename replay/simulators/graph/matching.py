"""Decides whether a text search finds a node, in each way that the tool may still work."""

from itertools import product

from afterrun.model.outcome import Record, resolve_estimates
from afterrun.model.values import leaves
from afterrun.replay.simulators.graph.settings import GraphTool


def matches(tool: GraphTool, query: str, node: Record) -> list[bool]:
    """Return whether the node's known fields match, for each behaviour. The likeliest is first."""
    found = []
    for fields in [tool.searches + tool.may_search] + [tool.searches] * bool(tool.may_search):
        values = resolve_estimates([node.get(name) for name in fields])
        texts = [leaf for leaf in leaves(values) if isinstance(leaf, str)]
        for match, case in product(tool.may("match"), tool.may("case")):
            if case == "ignored":
                found.append(_matches(match, query.lower(), [text.lower() for text in texts]))
            else:
                found.append(_matches(match, query, texts))
    return found


def _matches(match: str, query: str, texts: list[str]) -> bool:
    if match == "whole":
        return query in texts
    if match == "part":
        return any(query in text for text in texts)
    hits = (any(word in text for text in texts) for word in query.split())
    return all(hits) if match == "all_words" else any(hits)


def covers(tool: GraphTool, known: str, query: str) -> bool:
    """Return whether the query `known` surely finds every node that `query` finds."""
    if tool.may("case") == ["ignored"]:
        known, query = known.lower(), query.lower()
    return known == query or (known in query and {*tool.may("match")} <= {"part", "all_words"})
