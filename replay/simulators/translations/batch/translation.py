"""Splits a call that carries a list into one plain call for each item, and joins their answers."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import model_validator

from afterrun.model import naming
from afterrun.model.outcome import Estimated, Record, estimates_in, resolve_estimates
from afterrun.model.tool_status import is_refusal, may_have_acted
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, dump_json, leaves
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.simulators.records.expressions import (
    MissingValue,
    Partial,
    compile_formula,
    formulas_in,
    referenced,
    render,
)
from afterrun.replay.simulators.records.results import given_arguments
from afterrun.replay.simulators.records.translation import Translation, Untranslatable

MAX_ITEMS = 500
DONE, NOT_FOUND = {"ok": True}, "not found"
"""The plain result and error of an item that the real reply only counts or names."""

_FAILING = naming.word_set("failed failures errors missing skipped invalid unknown rejected not")


@dataclass
class Fate:
    """What became of one item. It has an error if the reply leaves it out or lists it as failed."""

    key: Json
    result: Json = None
    error: str | None = None


class Batch(Translation):
    """The form of a tool that takes a list. docs/reference/list-calls.md explains the keys."""

    each: str
    item: str | None = None
    key: str | None = None
    results: str | None = None
    found_by: str | None = None
    ordered: bool = True
    on_refusal: Literal["report", "skip", "undo"] | None = None
    reads: bool = False
    returns: Json = "$batch.results"

    @model_validator(mode="after")
    def _check(self) -> Self:
        for formula in formulas_in(self.returns):
            compile_formula(formula)
        return self

    def readers(self, tool: str) -> list[str]:
        return [tool] if self.reads else []

    def real_call(self, tool: str, plain: ToolCall) -> ToolCall:
        arguments = plain.named_arguments
        if self.item is None:
            return ToolCall(tool, {self.each: [arguments]})
        shared = {name: value for name, value in arguments.items() if name != self.item}
        return ToolCall(tool, {self.each: [arguments.get(self.item)]} | shared)

    def items(self, call: ToolCall) -> list[Record]:
        """Return the arguments of each plain call."""
        listed = call.named_arguments.get(self.each)
        shared = {name: value for name, value in call.named_arguments.items() if name != self.each}
        if not isinstance(listed, list) or not listed:
            raise self._unfit(f"its argument {self.each} is not a list with something in it")
        if len(listed) > MAX_ITEMS:
            raise self._unfit(f"its argument {self.each} has more than {MAX_ITEMS} items")
        if not all(type(one) in (str, int) if self.item else type(one) is dict for one in listed):
            raise self._unfit(f"{self.each} holds other items than the tool was seen to take")
        items = [({self.item: one} if self.item else one) | shared for one in listed]
        keys = [dump_json(self._key_of(item)) for item in items]
        if (self.item or self.key) and len({*keys}) < len(keys):
            raise self._unfit("it names a record twice, which the real tool may do once or twice")
        return items

    def plain_calls(self, call: ToolCall) -> list[ToolCall]:
        items = self.items(call)
        if not call.answered:
            return [ToolCall(call.name, item) for item in items]
        if self.is_refused_whole(call):
            item = self.culprit(call, items)
            return [ToolCall(call.name, item, call.result, call.error, True, status="refused")]
        plain = [
            ToolCall(call.name, item, fate.result, fate.error, True)
            for item, fate in zip(items, self.fates(call, items), strict=True)
        ]
        for one in plain:
            one.status = "refused" if is_refusal(one) else None
        return plain

    def real_answer(self, call: ToolCall, answers: list[Answer]) -> Answer:
        items = self.items(call)
        failed = [answer for answer in answers if answer.refused]
        if failed and self.on_refusal == "undo":
            return failed[0]
        if failed and (self.on_refusal is None or len(answers) < len(items)):
            if len(failed) < len(answers) and not self.reads:
                raise Untranslatable(
                    "it is not known what the real tool does with the other items when it refuses "
                    "one: set `on_refusal` to undo, skip or report in its translation"
                )
            is_sure = len(answers) == 1 and failed[0].source == "recorded"
            estimated = failed[0].estimated if is_sure else [""]
            return Answer(failed[0].result, failed[0].error, estimated=estimated, refused=True)
        fates = []
        for item, answer in zip(items, answers, strict=True):
            is_left_out = self.on_refusal == "skip" and (answer.refused or answer.result is None)
            if answer.error is not None and not is_left_out:
                raise Untranslatable("it is not known how the real tool reports a refused item")
            result = _marked(answer.result, answer.estimated)
            fates.append(Fate(self._key_of(item), result, NOT_FOUND if is_left_out else None))
        parts = parts_of(fates)
        if not self.ordered and len(parts["results"]) > 1:
            parts["results"] = Estimated(resolve_estimates(parts["results"]))
        scope = {"args": given_arguments(call.arguments)}
        try:
            marked = render(self.returns, scope | {"batch": Partial(parts)})
            value = render(self.returns, scope | {"batch": Partial(resolve_estimates(parts))})
        except MissingValue:
            marked = value = Estimated()
        is_guess = any("" in answer.estimated for answer in answers)
        estimated = [""] if is_guess else [path for path, _ in estimates_in(marked)]
        return Answer(resolve_estimates(value), estimated=estimated)

    # Reading a real reply

    def is_refused_whole(self, call: ToolCall) -> bool:
        """Return whether a reply refuses the call, as opposed to reporting on its items."""
        if call.error is not None:
            return True
        reports = self._entries(call.result) is not None or any(_failing_lists(call.result))
        return is_refusal(call) and not reports

    def culprit(self, call: ToolCall, items: list[Record]) -> Record:
        """Return the item for which a call was refused, if nothing was done for the others."""
        named = self.named_in(call.error or as_text(call.result), items)
        if len(items) == 1:
            return items[0]
        is_undone = self.reads or self.on_refusal == "undo" or named == items[:1]
        if not named or not is_undone or may_have_acted(call):
            raise self._unfit("its refusal does not show what became of each item")
        return named[0]

    def named_in(self, text: str, items: list[Record]) -> list[Record]:
        keys = (re.escape(as_text(self._key_of(item))) for item in items)
        found = (re.search(rf"(?<![\w-]){key}(?![\w-])", text) for key in keys)
        return [item for item, is_named in zip(items, found, strict=True) if is_named]

    def fates(self, call: ToolCall, items: list[Record]) -> list[Fate]:
        """Return what a real reply says of each item."""
        keys = list(map(self._key_of, items))
        failed = {
            as_text(leaf) for listed in _failing_lists(call.result) for leaf in leaves(listed)
        }
        lost = [as_text(key) in failed for key in keys]
        if self.results is None:
            if any(_failing_lists(call.result)) and not any(lost):
                raise self._unfit("its reply does not say which of the items failed")
            lost = lost if any(lost) else self._uncounted(call, keys)
            return [
                Fate(key, None, NOT_FOUND) if is_lost else Fate(key, DONE)
                for key, is_lost in zip(keys, lost, strict=True)
            ]
        entries = self._entries(call.result)
        if isinstance(entries, list) and not self.found_by and len(entries) == len(items):
            return [Fate(key, entry) for key, entry in zip(keys, entries, strict=True)]
        if isinstance(entries, list) and self.found_by:
            fields = (
                entry.get(self.found_by) if type(entry) is dict else None for entry in entries
            )
            entries = dict(zip(map(as_text, fields), entries, strict=True))
        if not isinstance(entries, dict) or not entries.keys() <= {*map(as_text, keys)}:
            raise self._unfit("its result does not have one entry for each item")
        return [
            Fate(key, entries[as_text(key)])
            if as_text(key) in entries
            else Fate(key, None, NOT_FOUND)
            for key in keys
        ]

    def _uncounted(self, call: ToolCall, keys: list[Json]) -> list[bool]:
        """Return for each item whether a reply that names or counts those done leaves it out."""
        said = {as_text(leaf) for leaf in leaves(call.result)}
        if any(formula == "batch.done" for formula in formulas_in(self.returns)):
            return [as_text(key) not in said for key in keys]
        if not referenced(self.returns, "batch") & {"done", "results"}:
            return [False] * len(keys)
        counts = {*map(int, re.findall(r"(?<![\w-])\d{1,4}(?![\w-])", " ".join(said)))}
        if len(keys) in counts or not counts:
            return [False] * len(keys)
        if counts == {0} and naming.suggests_delete(call.name):
            return [True] * len(keys)
        raise self._unfit("its reply counts fewer items than it was given, and does not name them")

    def _entries(self, result: Json) -> Json:
        if self.results is None:
            return None
        for name in self.results.split(".") if self.results else []:
            result = result.get(name) if isinstance(result, dict) else None
        is_keyed = isinstance(result, dict) and "by_key" in referenced(self.returns, "batch")
        return result if isinstance(result, list) or (is_keyed and "error" not in result) else None

    def _key_of(self, item: Record) -> Json:
        name = self.item or self.key
        return item.get(name) if name else item

    def _unfit(self, reason: str) -> Untranslatable:
        return Untranslatable(reason, only_reads=self.reads)


def parts_of(fates: list[Fate]) -> Record:
    """Return what the template of a reply can use under `batch`."""
    done = [fate for fate in fates if fate.error is None]
    return {
        "results": [fate.result for fate in done],
        "by_key": {as_text(fate.key): fate.result for fate in done},
        "done": [fate.key for fate in done],
        "failed": [fate.key for fate in fates if fate.error is not None],
    }


def is_failing(name: str) -> bool:
    """Return whether a field's name says that it lists or counts the items that failed."""
    return not _FAILING.isdisjoint(naming.words(name))


def _failing_lists(result: Json) -> Iterator[list[Json]]:
    for name, value in result.items() if isinstance(result, dict) else ():
        if isinstance(value, list) and is_failing(name):
            yield value
        elif isinstance(value, dict):
            yield from _failing_lists(value)


def _marked(value: Json, estimated: list[str], path: str = "") -> Json:
    """Return a plain result with an estimate at each of these paths."""
    if path in estimated:
        return Estimated(value)
    prefix = f"{path}." if path else ""
    if isinstance(value, dict) and estimated:
        return {name: _marked(item, estimated, prefix + name) for name, item in value.items()}
    if isinstance(value, list) and estimated:
        return [_marked(item, estimated, f"{prefix}{at}") for at, item in enumerate(value)]
    return value
