"""Reads a call through its tool's settings: the items that it names, and the records it shows."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from afterrun.model.outcome import Record
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, decoded, quoted
from afterrun.replay.simulators.graph.settings import GraphTool, Shape
from afterrun.replay.simulators.records.gaps import Gap
from afterrun.replay.simulators.records.results import given_arguments
from afterrun.replay.simulators.text.blocks import unwrapped

MAX_ITEMS = 2000
_SETTINGS = "its settings in evals/tools.yaml"


@dataclass(frozen=True)
class Item:
    """One node, edge or fact that a call names, by the fields of the graph's records."""

    values: Record
    entry: int = 0
    """The position in the call's list of the entry that it came from."""


def entries_of(tool: GraphTool, arguments: Json) -> list[Json]:
    """Return the entries of the call's list, or the arguments themselves if it has none."""
    given = given_arguments(arguments)
    entries = given.get(tool.each) if tool.each else dict(given)
    return entries if isinstance(entries, list) else [entries]


def items_of(tool: GraphTool, shape: Shape, arguments: Json) -> list[Item]:
    """Return what a call names. Raise Gap if the settings do not cover its arguments."""
    if not isinstance(arguments, dict):
        raise Gap("its arguments are not known")
    given = given_arguments(arguments)
    _check_covered(tool, given)
    if tool.query and not isinstance(given.get(tool.query), str):
        raise Gap(f"its argument {tool.query} is not text")
    items = []
    for at, entry in enumerate(entries_of(tool, arguments) if tool.takes else []):
        if not isinstance(entry, dict):
            raise Gap(f"its argument {tool.each} is not an object or a list of objects")
        entry = given_arguments(entry)
        if tool.each:
            _check_covered(tool, entry)
        held = given | entry
        values = {name: held[place] for name, place in tool.takes.items() if place in held}
        for one in _spread(values, tool, shape):
            items.append(Item(one, at))
            if len(items) > MAX_ITEMS:
                raise Gap(f"it names more than {MAX_ITEMS:,} things")
    return items


def _check_covered(tool: GraphTool, given: Record) -> None:
    named = {tool.each, tool.query, tool.limit, *tool.takes.values(), *tool.ignores}
    for name in given.keys() - named:
        if given[name] not in tool.only_with.get(name, []):
            cause = f"the real tool was never seen with {name} set to {quoted(given[name])}"
            raise Gap(cause, f"{_SETTINGS}, if it makes no difference", f"ignores: [{name}]")
    for name, values in tool.only_with.items():
        if not tool.each and name not in given and None not in values:
            cause = f"the real tool was never seen without {name}"
            raise Gap(cause, f"{_SETTINGS}, if it makes no difference", f"ignores: [{name}]")


def _spread(values: Record, tool: GraphTool, shape: Shape) -> Iterator[Record]:
    """Yield one mapping for each key, end and fact, where the call gives lists of them."""
    if tool.does.endswith("_edges"):
        identifying = [name for name in shape.identity if name in tool.takes] or [*tool.takes]
        required = [name for name in identifying if tool.does == "add_edges" or name != shape.type]
    elif tool.does.endswith("_facts"):
        required = identifying = [*tool.takes]
    else:
        required = identifying = [shape.key] if shape.key in tool.takes else []
    if lacking := [name for name in required if name not in values]:
        raise Gap(f"it does not give {tool.takes[lacking[0]]}")
    spread = [name for name in identifying if name in values]
    lists = [values[name] if isinstance(values[name], list) else [values[name]] for name in spread]
    for chosen in product(*lists):
        if any(type(value) not in (str, int) for value in chosen):
            raise Gap("it names a node, an edge or a fact by something other than text or a number")
        yield values | dict(zip(spread, chosen, strict=True))


def content_of(call: ToolCall, wrapped_in: str) -> Json:
    """Return a call's result without its wrapper, in which JSON is text."""
    inner = unwrapped(call.result, wrapped_in) if wrapped_in else call.result
    if inner is not call.result and isinstance(decoded(inner), dict | list):
        return decoded(inner)
    return inner


def spelled(value: Json, spacing: str | None) -> str:
    """Return a value as JSON text, spaced as a tool's `spacing` says."""
    indent = {"two": 2, "four": 4}.get(spacing or "")
    separators = (",", ":") if spacing == "tight" else None
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)


@dataclass
class Shown:
    """The records in a result, in the lists in which they came."""

    node_lists: list[list[Record]] = field(default_factory=list)
    edge_lists: list[list[Record]] = field(default_factory=list)

    @classmethod
    def of(cls, result: Json, shape: Shape) -> "Shown":
        shown = cls()
        shown._collect([result], shape, in_list=False)
        return shown

    @property
    def nodes(self) -> list[Record]:
        return [node for nodes in self.node_lists for node in nodes]

    @property
    def edges(self) -> list[Record]:
        # A loop is both in a list of outgoing edges and in one of incoming edges.
        lists = self.edge_lists
        return [
            e for at, own in enumerate(lists) for e in own if all(e not in o for o in lists[:at])
        ]

    def _collect(self, values: list[Json], shape: Shape, in_list: bool) -> None:
        nodes, edges, inner = [], [], []
        for value in values:
            if isinstance(value, list):
                inner.append(value)
            elif not isinstance(value, dict):
                continue
            elif all(type(value.get(name)) in (str, int) for name in shape.identity):
                edges.append(value)
            elif _is_node(value, shape, in_list):
                nodes.append({name: value[name] for name in value if name in shape.fields})
                inner += [value[name] for name in value if name not in shape.fields]
            else:
                inner += value.values()
        self.node_lists += [nodes] if nodes else []
        self.edge_lists += [edges] if edges else []
        for value in inner:
            if isinstance(value, dict | list):
                is_list = isinstance(value, list)
                self._collect(value if is_list else [value], shape, is_list)


def _is_node(value: Record, shape: Shape, in_list: bool) -> bool:
    if type(value.get(shape.key)) not in (str, int):
        return False
    own = len(value.keys() & shape.fields)
    return own > 1 or (in_list and own == len(value))


def asked_keys(items: list[Item], shape: Shape) -> list[str]:
    return list(dict.fromkeys(as_text(i.values[shape.key]) for i in items if shape.key in i.values))
