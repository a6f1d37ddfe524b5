"""Where in a tool's result its records are: at the top, or inside an envelope."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.records.learning.evidence import (
    Evidence,
    Use,
    mostly,
    required,
    usual_keys,
)

_ACKNOWLEDGEMENT = re.compile(
    r"ok(ay)?|done|succe.*|sucesso|updated|changed|modified|saved|200|201|.* success(ful(ly)?)?\W*",
    re.IGNORECASE,
)
_ABOUT_THE_REPLY = naming.word_set(
    "ok success found error errors message msg meta metadata pagination paging links warnings "
    "page pages cursor next more offset limit count took latency elapsed request trace cached "
    "object version api"
)
_MOST_KINDS = 12
_LONGEST_RECEIPT = 500
_COUNTING = naming.word_set("total count size items results records")
_ABOUT_THE_ITEM = naming.word_set("cursor score rank distance relevance similarity typename")


def is_acknowledgement(value: Json) -> bool:
    return isinstance(value, str | int) and bool(_ACKNOWLEDGEMENT.fullmatch(str(value)[-100:]))


def is_bare_acknowledgement(use: Use) -> bool:
    """Return whether a reply only says that the call went through, and repeats its arguments."""

    def is_bare(name: str, value: Json) -> bool:
        if isinstance(value, dict):
            return all(is_bare(*part) for part in value.items())
        return (
            value in (None, "")
            or as_text(value) in use.values
            or value in use.args.values()
            or (is_acknowledgement(value) and len(str(value)) < 100)
            or (value is True and is_acknowledgement(name))
            or naming.is_time(value)
            or (isinstance(value, str) and "message" in naming.words(name))
        )

    return is_bare("ok", use.result)


def reports_an_act(use: Use) -> bool:
    """Return whether a reply is a mere receipt, or has the tool's own verb as a thing done."""
    reply = as_text(use.result)
    if reply.count("\n") > 2:  # a page of text can hold any word
        return False
    return is_bare_acknowledgement(use) or (
        len(reply) < _LONGEST_RECEIPT and naming.reply_reports_action(use.call.name, reply)
    )


@dataclass
class Shape:
    uses: list[Use]
    """Those that found something."""
    path: tuple[str, ...]

    def payload(self, use: Use) -> Json:
        value = use.result
        for name in self.path:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def records(self, use: Use) -> list[Record]:
        items = self.items(use)
        if self.node:
            return [item[self.node] for item in items if isinstance(item.get(self.node), dict)]
        return items

    @cached_property
    def node(self) -> str | None:
        """The field of each item that holds its record, as in `{cursor, node}`."""
        items = [item for use in self.uses for item in self.items(use)] if self.many else []
        names = {n for item in items for n in item if _ABOUT_THE_ITEM.isdisjoint(naming.words(n))}
        name = names.pop() if len(names) == 1 else None
        return name if all(isinstance(item.get(name or ""), dict) for item in items) else None

    def items(self, use: Use) -> list[Record]:
        found = self.payload(use)
        return [
            one for one in (found if isinstance(found, list) else [found]) if isinstance(one, dict)
        ]

    def has_more(self, use: Use) -> bool:
        """Whether the envelope tells of records beyond those that it holds."""
        size = len(self.items(use))
        return any(
            bool(value)
            if {"more", "next", "truncated"} & {*naming.words(name)}
            else type(value) is int and value > size and _is_total(name)
            for name, value in _named_leaves(use.result)
        )

    @cached_property
    def many(self) -> bool:
        return mostly(isinstance(self.payload(use), list) for use in self.uses)

    @cached_property
    def shown(self) -> list[tuple[Use, Record]]:
        return [(use, record) for use in self.uses for record in self.records(use)]

    @cached_property
    def fields(self) -> list[str]:
        return usual_keys([record for _, record in self.shown], 0.95)

    @cached_property
    def echoes(self) -> dict[str, str]:
        """For each argument that its one record repeats, the field that does."""
        found = {}
        for name in () if self.many else required(self.uses):
            fields = [
                f
                for f in self.fields
                if mostly(_spells(r.get(f), u.args[name]) for u, r in self.shown)
            ]
            if fields:
                found[name] = max(
                    fields, key=lambda f: (naming.same_field(name, f), naming.is_id_name(f))
                )
        return found


def shapes_of(evidence: Evidence) -> dict[str, Shape]:
    fruitful = {tool: evidence.fruitful(tool) for tool in list(evidence.uses)}
    tops = [_top_keys([use.result for use in uses]) for uses in fruitful.values()]
    shapes = {}
    for tool, uses in fruitful.items():
        shape = shapes[tool] = Shape(uses, ())
        while mostly(isinstance(shape.payload(use), dict) for use in uses) and len(shape.path) < 5:
            shared = not shape.path and tops.count(_top_keys([use.result for use in uses])) > 1
            if (inner := _wrapped(shape, shared)) is None:
                break
            shape = shapes[tool] = Shape(uses, (*shape.path, inner))
        shapes[tool] = Shape(
            [use for use in uses if shape.payload(use) not in (None, [], {})], shape.path
        )
    return shapes


def kinds_of(shape: Shape) -> list[Shape]:
    """A tool that takes any id may answer with quite different records. The commonest first."""
    kinds: list[tuple[set[str], list[Use]]] = []
    arguments = required(shape.uses)
    if shape.many or len(arguments) != 1 or len(shape.shown) != len(shape.uses):
        return [shape]
    for use, record in shape.shown:
        names = {*record}
        alike = (
            uses for first, uses in kinds if 2 * len(first & names) > min(len(first), len(names))
        )
        if (uses := next(alike, None)) is not None:
            uses.append(use)
        elif len(kinds) == _MOST_KINDS:
            return [shape]
        else:
            kinds.append((names, [use]))
    found = [Shape(uses, shape.path) for _, uses in sorted(kinds, key=lambda k: -len(k[1]))]
    are_records = all(kind.echoes and len(kind.fields) > 2 for kind in found)
    return found if len(found) > 1 and are_records else [shape]


def _named_leaves(value: Json) -> Iterator[tuple[str, Json]]:
    for name, part in value.items() if isinstance(value, dict) else ():
        yield from _named_leaves(part) if isinstance(part, dict | list) else [(name, part)]


def _is_total(name: str) -> bool:
    return "total" in naming.words(name) and {*naming.words(name)} <= _COUNTING


def _top_keys(results: list[Json]) -> set[str]:
    return set(usual_keys([result for result in results if isinstance(result, dict)]))


def _wrapped(shape: Shape, other_tools_alike: bool) -> str | None:
    """The one field that holds what the tool has to say, if all others are about the reply."""
    outer = [(use, value) for use in shape.uses if isinstance(value := shape.payload(use), dict)]
    names = [n for n in usual_keys([value for _, value in outer]) if not _is_wrapping(n, outer)]
    inner = {name: Shape(shape.uses, (*shape.path, name)) for name in names}
    boxes = [n for n in names if any(isinstance(value.get(n), dict | list) for _, value in outer)]
    is_keyed = any(
        naming.is_id_name(name) or naming.is_id_name(f) for name, f in shape.echoes.items()
    )
    echoing = [
        name
        for name in boxes
        if inner[name].echoes.keys() >= shape.echoes.keys() and inner[name].echoes
    ]
    if len(echoing) == 1 and len(names) - len(boxes) <= (0 if is_keyed else 2):
        return echoing[0]
    if len(boxes) != 1 or len(names) != 1:
        return None
    box = inner[boxes[0]]
    if is_keyed:  # a record may be no more than its key and one list
        is_own = not box.many or other_tools_alike or not any(map(naming.is_id_name, box.fields))
        return None if is_own and not _is_deeper_envelope(box) else boxes[0]
    return boxes[0]


def _is_deeper_envelope(box: Shape) -> bool:
    return not box.many and box.path[-1].lower() in ("data", "result", "payload", "response")


def _is_wrapping(name: str, outer: list[tuple[Use, Record]]) -> bool:
    if not _ABOUT_THE_REPLY.isdisjoint(naming.words(name)[:2]):
        return not any(_has_records(value.get(name)) for _, value in outer)

    def tells_nothing(use: Use, value: Record) -> bool:
        found = value.get(name)
        sizes = [len(other) for other in value.values() if isinstance(other, list)]
        is_count = type(found) is int and any(
            found == size or (found > size and "total" in naming.words(name)) for size in sizes
        )
        is_echo = not isinstance(found, dict | list) and as_text(found) in use.values
        return (
            is_count
            or is_echo
            or found is None
            or is_acknowledgement(found)
            or naming.is_time(found)
        )

    return all(tells_nothing(use, value) for use, value in outer)


def _has_records(value: Json) -> bool:
    if isinstance(value, dict):
        return len(value) > 3 and any(naming.is_prose(leaf) for leaf in leaves(value))
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _spells(value: Json, argument: Json) -> bool:
    return (
        not isinstance(value, dict | list) and as_text(value).lower() == as_text(argument).lower()
    )
