"""Rules for the tools that change nothing."""

from collections import defaultdict

from afterrun.model import naming
from afterrun.model.values import Json, as_text, dump_json
from afterrun.replay.simulators.records.expressions import (
    GUESS,
    RECORD,
    RECORDS,
    path_expression,
    placeholder,
    referenced,
)
from afterrun.replay.simulators.records.learning.cases import Case, places
from afterrun.replay.simulators.records.learning.evidence import (
    Evidence,
    Parts,
    Use,
    arguments_of,
    distinct,
    mostly,
    required,
)
from afterrun.replay.simulators.records.learning.filters import Found, learn_filters
from afterrun.replay.simulators.records.learning.formulas import explain, is_computed
from afterrun.replay.simulators.records.learning.replies import around_each, envelope
from afterrun.replay.simulators.records.learning.roles import is_only_talk
from afterrun.replay.simulators.records.learning.shapes import Shape
from afterrun.replay.simulators.records.learning.tables import Draft, Tables, key_arguments, key_in
from afterrun.replay.simulators.records.learning.wording import (
    ENOUGH_FOR_A_CONSTANT,
    escaped,
    looks_personal,
)
from afterrun.replay.simulators.records.results import USER_KEY

_LARGEST_CONSTANT = 8000


def of_records(tool: str, shape: Shape, tables: Tables, evidence: Evidence) -> Parts | None:
    """For a tool that shows one record or several."""
    if (
        not shape.shown
        or not mostly(shape.records(use) for use in shape.uses)
        or len(shape.fields) < 1
        or _is_only_text(shape)
    ):
        return None
    draft = tables.of(tool, shape)
    if draft is None:
        if _is_constant(tool, evidence) or any(map(_is_data, shape.fields)):
            return None
        if (key := tables.key_for(tool, shape)) is None:
            return None
        draft = tables.add(tool, key, shape.fields, shape.path)
    parts = _addressing(tool, shape, draft, evidence)
    for use, record in shape.shown:
        if key_text := key_in(draft, shape, use, record):
            draft.records[key_text] = record | draft.records.get(key_text, {})
    if shape.node:
        parts["each"] = around_each(shape)
    draft.fields += [name for name in shape.fields if name not in draft.fields]
    if shape.path:
        parts["returns"] = envelope(shape, [use.scope for use in shape.uses])
    return parts


def _is_only_text(shape: Shape) -> bool:
    """Return whether each result is a text in a wrapper, as `{"output": "..."}` is."""
    values = [record.get(shape.fields[0]) for _, record in shape.shown]
    is_text = all(isinstance(value, str) for value in values) and any(map(naming.is_prose, values))
    return is_text and len(shape.fields) == 1 and not shape.many


def _addressing(tool: str, shape: Shape, draft: Draft, evidence: Evidence) -> Parts:
    uses = evidence.accepted(tool)
    key = [USER_KEY] if draft.by_asker else key_arguments(draft, shape)
    if not shape.many and key and {*required(shape.uses)} <= {*key}:
        draft.key_names.update(key)
        return {
            "reads": draft.name,
            "key": key,
            "ignores": [n for n in arguments_of(uses) if n not in key],
        }
    found = [(use, shape.records(use)) for use in shape.uses if shape.records(use)]
    parts = {"lists" if shape.many else "finds": draft.name} | learn_filters(
        found, uses, shape.many
    )
    if shape.many and not parts.get("limit") and "searches" not in parts:
        parts["limit"] = _page_size(shape, parts.get("limit_argument"))
    if not required(uses) and not parts["where"]:
        parts["per_user"] = _depends_on_asker(uses)
    else:
        parts["per_user"] = _differs_by_asker(uses) and "context" not in as_text(parts["where"])
    return parts


def _page_size(shape: Shape, argument: str | None) -> int | None:
    """The size of the results that say that there is more, if none is longer."""
    sizes = {use: len(shape.items(use)) for use in shape.uses if argument not in use.args}
    cut = {size for use, size in sizes.items() if shape.has_more(use)}
    return max(cut) if cut and max(cut) == max(sizes.values()) else None


def of_values(tool: str, shape: Shape, tables: Tables, evidence: Evidence) -> Parts:
    """For any other: one that shows a record's id or a part of it, passages, or no state at all."""
    uses = evidence.accepted(tool)
    if not uses:  # its replies cannot be read, so only a recording can stand for one
        return {"touches": "nothing", "per_user": True}
    if all(map(is_only_talk, uses)):
        return _of_talk(uses)
    if _is_constant(tool, evidence):
        is_sure = len({use.conversation.asker for use in uses}) >= ENOUGH_FOR_A_CONSTANT
        constant = escaped(uses[0].result)
        return {"touches": "nothing", "returns": constant if is_sure else {GUESS: constant}}
    for draft in tables.drafts.values() if shape.uses else ():
        if parts := _view(shape, draft) or _ids(shape, draft, uses):
            return parts
    if parts := _passages(tool, shape, tables, uses):
        return parts
    cases = [Case(use, use.scope, use.result) for use in uses]
    if is_computed(cases):
        return {"touches": "nothing", "returns": explain(cases)}
    per_user = _differs_by_asker(uses) or not any(use.args for use in uses)
    return {"touches": "nothing", "per_user": per_user}


def _of_talk(uses: list[Use]) -> Parts:
    """A sub-agent's answer is its own, but the reply to a thought or a handoff is fixed."""
    if any(use.call in use.conversation.delegating for use in uses):
        return {"touches": "nothing"}
    return {"touches": "nothing", "returns": explain([Case(u, u.scope, u.result) for u in uses])}


def _view(shape: Shape, draft: Draft) -> Parts | None:
    """It takes a key, and answers with something that the record has."""
    arguments = required(shape.uses)
    if len(arguments) != 1 or len(draft.key) != 1:
        return None
    cases = [
        Case(use, use.scope | {"record": record}, use.result)
        for use in shape.uses
        if (record := draft.records.get(as_text(use.args[arguments[0]])))
    ]
    template = explain(cases) if cases else None
    shown = referenced(template, "record") - {*draft.key}
    if not shown or "unknown" in as_text(template) or GUESS in as_text(template):
        return None
    return {"reads": draft.name, "key": arguments, "returns": template}


def _ids(shape: Shape, draft: Draft, uses: list[Use]) -> Parts | None:
    """It answers with the key of a record, or with the keys of several."""
    if len(draft.key) != 1 or draft.by_asker:
        return None
    lone = shape.fields if len(shape.fields) == 1 and not shape.many else []
    shape = Shape(shape.uses, (*shape.path, *lone))
    keys = [shape.payload(use) if shape.many else [shape.payload(use)] for use in shape.uses]
    found: Found = [
        (use, records)
        for use, listed in zip(shape.uses, keys, strict=True)
        if isinstance(listed, list)
        if (records := [draft.records[k] for k in map(as_text, listed) if k in draft.records])
    ]
    if 2 * len(found) < len(keys):
        return None
    parts = learn_filters(found, uses, shape.many)
    if not parts["where"] and not naming.looks_like_id(found[0][1][0].get(draft.key[0])):
        return None
    each = placeholder(path_expression("record", draft.key))
    returns = envelope(shape, [use.scope for use in shape.uses], None if shape.many else each)
    parts |= {"lists": draft.name, "each": each} if shape.many else {"finds": draft.name}
    parts |= {"per_user": not parts["where"] and _depends_on_asker(uses), "sorted_by": None}
    return parts | ({} if returns == RECORDS else {"returns": returns})


def _passages(tool: str, shape: Shape, tables: Tables, uses: list[Use]) -> Parts | None:
    """It takes a query, and answers with text."""
    if shape.uses and not shape.many and shape.fields:  # one passage, with a title perhaps
        found: Found = [(use, shape.records(use)) for use in shape.uses]
        each = RECORD
    else:
        texts = [shape.payload(use) if shape.many else [shape.payload(use)] for use in shape.uses]
        found = [
            (u, [{"text": t} for t in listed]) for u, listed in zip(shape.uses, texts, strict=True)
        ]
        each = "$record.text"
    if not mostly(
        records and any(map(naming.is_prose, records[0].values())) for _, records in found
    ):
        return None
    found = [(use, records) for use, records in found if records]
    parts = learn_filters(found, uses, shape.many)
    contained = [c for c in parts["where"] if c.startswith("contains(")]
    if contained and "searches" not in parts:
        [parts["searches"]] = referenced(f"${{{contained[0]}}}", "args")
        parts["where"].remove(contained[0])
    asked = [use.args.get(parts.get("searches", "")) for use in uses]
    # Another path, id or date gets another text, not the nearest one.
    if not mostly(map(_is_free_text, asked), 0.5):
        return None
    draft = tables.add(tool, [], list(found[0][1][0]))
    parts |= {"lists": draft.name, "each": each} if shape.many else {"finds": draft.name}
    returns = envelope(shape, [use.scope for use in shape.uses], None if shape.many else each)
    return parts | {"per_user": _differs_by_asker(uses), "sorted_by": None, "returns": returns}


def _is_constant(tool: str, evidence: Evidence) -> bool:
    """Whether it gave several people the same answer, which is then none of theirs."""
    uses = evidence.accepted(tool)
    result = uses[0].result
    if any(use.args for use in uses) or distinct(use.result for use in uses) > 1:
        return False
    about = naming.table_name(naming.tool_subject(tool))
    is_written = any(
        naming.suggests_action(other) and naming.table_name(naming.tool_subject(other)) == about
        for other in evidence.uses
    )
    return (
        len({use.conversation.asker for use in uses}) > 1
        and not is_written
        and not naming.is_first_person(tool)
        and len(dump_json(result)) <= _LARGEST_CONSTANT
        and result not in ([], {}, None)
        and not looks_personal(result)
        and not _may_be_one_persons(uses)
    )


def _may_be_one_persons(uses: list[Use]) -> bool:
    """Conversations that name no user may all be the same one's."""
    if len({use.conversation.setting.caller.get("user_id") for use in uses} - {None}) > 1:
        return False
    names = {place.name for place in places({"record": {"": uses[0].result}}, deepest=8)}
    is_keyed = any(naming.words(name)[-1:] == ("id",) for name in names)
    few = len({use.conversation for use in uses}) < 3
    return any(map(naming.is_about_a_person, names)) or (is_keyed and few)


def _depends_on_asker(uses: list[Use]) -> bool:
    """Unless two people were seen to get the same answer."""
    askers: dict[str, set[str]] = defaultdict(set)
    for use in uses:
        askers[dump_json([use.args, use.result])].add(use.conversation.asker)
    return _differs_by_asker(uses) or all(len(found) == 1 for found in askers.values())


def _differs_by_asker(uses: list[Use]) -> bool:
    """Whether named users mostly got different answers to the same question."""
    answers: dict[str, dict[str, str]] = defaultdict(dict)
    for use in uses:
        if context := use.conversation.setting.caller:
            answers[dump_json(use.args)].setdefault(dump_json(context), dump_json(use.result))
    shared = [by_asker for by_asker in answers.values() if len(by_asker) > 1]
    return mostly((len({*by_asker.values()}) > 1 for by_asker in shared), 0.6)


def _is_free_text(value: Json) -> bool:
    """Return whether it has several words, or is in a script that puts no spaces between them."""
    return (
        isinstance(value, str)
        and not (naming.is_date(value) or "/" in value)
        and (" " in value.strip() or any(ord(letter) > 0xE00 for letter in value))
    )


def _is_data(field: str) -> bool:
    """A mapping by date or by id is no record."""
    return naming.is_date(field) or (naming.looks_like_id(field) and not field.isidentifier())
