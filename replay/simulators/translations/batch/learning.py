"""Finds the tools whose list argument holds separate records, and the form of their replies.

A list may also be one value, such as the lines of an order or the recipients of a message. So the
reply must have an entry for each item, or the items must be keys of records that other calls show.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay.simulators.records.expressions import referenced
from afterrun.replay.simulators.records.learning.evidence import (
    Conversation,
    Evidence,
    ToolUse,
    mostly,
)
from afterrun.replay.simulators.records.translation import Untranslatable
from afterrun.replay.simulators.reply_templates import Case, ReplyLearner, doubts_in, private_words
from afterrun.replay.simulators.translations.batch.translation import Batch, is_failing, parts_of

_MANY = naming.word_set("bulk batch many multiple multi mass")
_SAYS_UNDONE = re.compile(r"rolled back|nothing (?:was|has been)|no \w+ (?:were|was) \w+ed", re.I)
_MAX_USES = 200


def propose_batches(
    conversations: list[Conversation], open_tools: list[str], kept: dict[str, Batch]
) -> dict[str, Batch]:
    evidence = Evidence(conversations)
    found = {tool: _batch(tool, evidence.uses[tool][:_MAX_USES]) for tool in open_tools}
    return {tool: batch for tool, batch in found.items() if batch}


def _batch(tool: str, uses: list[ToolUse]) -> Batch | None:
    lists = {name for use in uses for name, value in use.args.items() if isinstance(value, list)}
    if len(lists) != 1 or naming.suggests_send(tool):
        return None
    [each] = lists
    uses = [use for use in uses if use.args.get(each) != []]
    if not mostly(isinstance(use.args.get(each), list) for use in uses):
        return None
    uses = [use for use in uses if isinstance(use.args.get(each), list)]
    form = _form(each, [item for use in uses for item in use.args[each]], uses)
    answered = [use for use in uses if use.call.error is None]
    if form is None or not answered:
        return None
    form.reads = naming.suggests_read_only(tool)
    for batch in _with_results(form, answered):
        if batch.reads and batch.results is None:
            return None
        if fitted := _with_reply(batch, uses):
            return fitted if _has_separate_items(tool, fitted, answered) else None
    return None


def _form(each: str, items: list[Json], uses: list[ToolUse]) -> Batch | None:
    """Return how the items become arguments."""
    shared = {name for use in uses for name in use.args} - {each}
    if all(type(item) in (str, int) for item in items):
        name = re.sub(r"ies$", "y", each) if each.endswith("ies") else each.removesuffix("s")
        return Batch(each=each, item=name) if name and name not in shared else None
    if not all(isinstance(item, dict) and item and shared.isdisjoint(item) for item in items):
        return None
    keys = [
        name
        for name in items[0]
        if naming.is_id_name(name) and all(type(item.get(name)) in (str, int) for item in items)
        if all(len({item[name] for item in use.args[each]}) == len(use.args[each]) for use in uses)
    ]
    return Batch(each=each, key=keys[0] if keys else None)


def _with_results(form: Batch, uses: list[ToolUse]) -> Iterator[Batch]:
    """Yield the ways in which a reply may hold a result for each item, and last one with none."""
    places = {path: value for use in uses for path, value in _collections(use.result) if value}
    for path, value in places.items():
        if isinstance(value, dict):
            yield form.model_copy(update={"results": path, "returns": "$batch.by_key"})
            continue
        entry = next(one for one in value if one)
        keys = {as_text(key) for use in uses for key in leaves(use.args[form.each])}
        fields = [name for name in entry if as_text(entry[name]) in keys]
        has_nulls = any(
            None in one for one in (dict(_collections(u.result)).get(path, []) for u in uses)
        )
        for field in fields if fields and (form.item or form.key) and not has_nulls else [None]:
            yield form.model_copy(update={"results": path, "found_by": field})
    yield form.model_copy(update={"returns": None})


def _collections(result: Json, path: str = "", depth: int = 0) -> Iterator[tuple[str, Json]]:
    """Yield each list or mapping of objects near the top of a result."""
    if isinstance(result, list | dict):
        held = [*result.values()] if isinstance(result, dict) else result
        if any(held) and all(isinstance(one, dict | None) for one in held):
            yield path, result
    for name, value in result.items() if isinstance(result, dict) and depth < 2 else ():
        if "." not in name and not is_failing(name):
            yield from _collections(value, f"{path}.{name}".lstrip("."), depth + 1)


def _with_reply(batch: Batch, uses: list[ToolUse]) -> Batch | None:
    """Return the translation with its reply and its way of refusing, if its form fits the calls."""
    reported = [use for use in uses if not batch.is_refused_whole(use.call)]
    data = [[use.args, use.result] if batch.results is not None else use.args for use in reported]
    keys = {as_text(key) for use in uses for key in leaves(use.args[batch.each])}
    learner = _BatchReplies(private_words(data, keys))
    # A reply that leaves items out can be read only with the template that the others give.
    if batch.results is None:
        whole = [use for use in reported if _accounts_for_all(use, batch)] or reported
        batch = batch.model_copy(update={"returns": _template(learner, batch, whole)})
    cases = _cases(batch, reported)
    if not cases or (batch.results is not None and len(cases) < 0.9 * len(reported)):
        return None
    returns = learner.learn(cases)
    if batch.results is not None and not _gives_results(returns):
        returns = learner.learn([_in_asked_order(case, batch) for case in cases])
        if not (batch.found_by and _gives_results(returns)):
            return None
        batch = batch.model_copy(update={"ordered": False})
    if batch.reads and batch.found_by and not (batch.ordered and any(map(_is_unsorted, cases))):
        # It may give records in its own order, which a rule that lists learns from varied calls.
        if len({as_text(use.args[batch.each]) for use in uses}) > 1:
            return None
        batch = batch.model_copy(update={"ordered": False})
    if doubts_in(returns) > 2 or _holds_a_record(returns, batch):
        return None
    way = _on_refusal(batch, uses, cases, len(reported))
    return batch.model_copy(update={"returns": returns, "on_refusal": way})


def _gives_results(template: Json) -> bool:
    return any(leaf in ("$batch.results", "$batch.by_key") for leaf in leaves(template))


class _BatchReplies(ReplyLearner):
    def _always_empty(self, name: str) -> Json:
        return "$batch.failed" if is_failing(name) else []

    def _chosen(self, formulas: list[str], name: str) -> str | None:
        is_count = any(formula.startswith("len(") for formula in formulas)
        wanted = "len(batch.failed)" if is_failing(name) else "len(batch.done)"
        if is_count and {"requested", "total"} & {*naming.words(name)}:
            return formulas[-1] if "len(batch.done)" not in formulas else wanted
        return wanted if wanted in formulas else formulas[0]


def _accounts_for_all(use: ToolUse, batch: Batch) -> bool:
    items, text = use.args[batch.each], as_text(use.result)
    with suppress(Untranslatable):
        if len(batch.named_in(text, batch.items(use.call))) == len(items):
            return True
    return str(len(items)) in re.findall(r"(?<![\w-])\d+(?![\w-])", text)


def _template(learner: ReplyLearner, batch: Batch, uses: list[ToolUse]) -> Json:
    cases = _cases(batch, uses)
    return learner.learn(cases) if cases else None


def _cases(batch: Batch, uses: list[ToolUse]) -> list[Case]:
    cases = []
    for use in uses:
        with suppress(Untranslatable):
            parts = parts_of(batch.fates(use.call, batch.items(use.call)))
            parts = {
                name: v
                for name, v in parts.items()
                if batch.results is not None or name in ("done", "failed")
            }
            cases.append(Case(use.result, {"batch": parts, "args": use.args}))
    return cases


def _in_asked_order(case: Case, batch: Batch) -> Case:
    def replaced(value: Json, path: list[str]) -> Json:
        if not path:
            return case.scope["batch"]["results"]
        return value | {path[0]: replaced(value[path[0]], path[1:])}

    return Case(replaced(case.value, [*filter(None, (batch.results or "").split("."))]), case.scope)


def _is_unsorted(case: Case) -> bool:
    keys = [(len(key), key) for key in map(as_text, case.scope["batch"]["done"])]
    return keys != sorted(keys)


def _holds_a_record(template: Json, batch: Batch) -> bool:
    """Return whether a reply has an id of its own, as an order does beside its lines."""
    return isinstance(template, dict) and any(
        (
            naming.is_id_name(name)
            and not referenced(part, "args") | referenced(part, "batch")
            and "request" not in naming.words(name)
        )
        or _holds_a_record(part, batch)
        for name, part in template.items()
        if name != "as"
    )


def _has_separate_items(tool: str, batch: Batch, uses: list[ToolUse]) -> bool:
    """Return whether the calls show that each item is a record of its own."""
    is_named = not _MANY.isdisjoint(naming.words(tool))
    shared = {name for use in uses for name in use.args} - {batch.each}
    # With the id of a parent, an update may replace the parent's whole list.
    if any(map(naming.is_id_name, shared)) and naming.suggests_update(tool):
        moves = {"move", "assign", "reassign"} & {*naming.words(tool)}
        if not (is_named or moves):
            return False
    name = batch.item or batch.key
    if batch.results is not None:
        cases = _cases(batch, uses)
        return (
            bool(name and (batch.found_by or "by_key" in referenced(batch.returns, "batch")))
            or all(
                _repeats(item, entry)
                for case in cases
                for item, entry in zip(
                    case.scope["args"][batch.each], case.scope["batch"]["results"], strict=False
                )
            )
            or is_named
        )
    if name is None:
        return (
            is_named or "done" in referenced(batch.returns, "batch")
        ) and naming.suggests_create(tool)
    keys = [
        (as_text(item[name] if isinstance(item, dict) else item), use)
        for use in uses
        for item in use.args[batch.each]
    ]
    is_seen = sum(any(_records_of(key, use.conversation.uses, use)) for key, use in keys)
    return (naming.is_id_name(name) and (is_named or 2 * is_seen >= len(keys))) or is_seen == len(
        keys
    )


def _repeats(item: Json, entry: Json) -> bool:
    """Return whether an entry holds some of an item's values, or is the id of a new record."""
    given, held = ({*map(as_text, leaves(one))} for one in (item, entry))
    is_new = isinstance(entry, dict) and any(map(naming.is_id_name, entry))
    return entry is None or bool(given & held) or (isinstance(item, dict) and is_new)


def _records_of(key: str, uses: list[ToolUse], besides: ToolUse) -> Iterator[Record]:
    """Yield the objects in other calls' results that hold a key in an id field."""

    def within(value: Json) -> Iterator[Record]:
        if isinstance(value, dict) and len(value) > 1:
            own = (held for name, held in value.items() if naming.is_id_name(name))
            if as_text(next(own, None)) == key:
                yield value
        if isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from within(inner)

    for use in uses:
        if use.call.name != besides.call.name and not use.refused:
            yield from within(use.result)


def _on_refusal(batch: Batch, uses: list[ToolUse], cases: list[Case], reported: int) -> str | None:
    """Return what the tool does with the other items when it cannot do one, if calls show that."""
    parts = [case.scope["batch"] for case in cases]
    has_list = "failed" in referenced(batch.returns, "batch")
    if any(part["failed"] for part in parts) or (has_list and batch.results is None):
        return "skip"
    entries = [entry for part in parts for entry in part.get("results", [])]
    tool = uses[0].call.name
    if any(
        entry is None or is_refusal(ToolCall(tool, {}, entry, answered=True)) for entry in entries
    ):
        return "report"
    if len(cases) < reported and "done" in referenced(batch.returns, "batch"):
        return "skip"
    refused = [use for use in uses if batch.is_refused_whole(use.call)]
    verdicts = {_was_undone(batch, use) for use in refused} - {None}
    return "undo" if verdicts == {True} else None


def _was_undone(batch: Batch, use: ToolUse) -> bool | None:
    """Return whether a refused call left the items before the refused one as they were."""
    try:
        items = batch.items(use.call)
    except Untranslatable:
        return None
    words = use.call.error or as_text(use.result)
    if not (named := batch.named_in(words, items)):
        return None
    if batch.reads or _SAYS_UNDONE.search(words):
        return True
    name, others = batch.item or batch.key or "", use.conversation.uses
    later = list(
        takewhile(lambda one: not naming.suggests_action(one.call.name), others[use.at + 1 :])
    )
    for item in items[: items.index(named[0])]:
        key = as_text(item.get(name))
        before = [*_records_of(key, others[: use.at], use)]
        if (after := next(_records_of(key, later, use), None)) is None:
            continue
        if naming.suggests_delete(use.call.name):
            return True
        given = {field: value for field, value in item.items() if field in after}
        if any(not same(after[field], value) for field, value in given.items()):
            return True
        if before and not same(before[-1], after):
            return False
    return None
