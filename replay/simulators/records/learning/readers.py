"""Learns the rules of tools that change nothing."""

from collections import defaultdict
from dataclasses import replace

from afterrun.model import naming
from afterrun.model.values import Json, as_text, dump_json
from afterrun.replay.simulators.records.expressions import (
    GUESS,
    RECORD,
    RECORDS,
    literal,
    path_expression,
    placeholder,
    referenced,
)
from afterrun.replay.simulators.records.learning.evidence import (
    Case,
    Evidence,
    RuleParts,
    ToolUse,
    arguments_of,
    count_distinct,
    mostly,
    places,
    possible_key_arguments,
    usual_keys,
)
from afterrun.replay.simulators.records.learning.filters import Results, learn_filters
from afterrun.replay.simulators.records.learning.parts import field_argument, learn_field_choice
from afterrun.replay.simulators.records.learning.roles import is_conversational
from afterrun.replay.simulators.records.learning.series import learn_series
from afterrun.replay.simulators.records.learning.tables import (
    ResultShape,
    TableDraft,
    Tables,
    key_arguments,
    key_in,
)
from afterrun.replay.simulators.records.learning.templates import (
    MIN_CONSTANT_SUPPORT,
    is_computed,
    is_data_key,
    learn_template,
    literal_template,
    looks_personal,
)
from afterrun.replay.simulators.records.results import USER_KEY

_MAX_CONSTANT_LENGTH = 8000


def learn_record_reader(
    tool: str, shape: ResultShape, tables: Tables, evidence: Evidence
) -> RuleParts | None:
    """Learn the rule of a tool that shows records, or return None if it shows none."""
    if (
        not shape.shown
        or not mostly(shape.records(use) for use in shape.uses)
        or len(shape.fields) < 1
        or _is_only_text(shape)
        or field_argument(shape.uses)
    ):
        return None
    draft = tables.of(tool, shape)
    if draft is None:
        if _is_constant(tool, evidence) or any(map(is_data_key, shape.fields)):
            return None
        if (key := tables.key_for(tool, shape)) is None:
            return None
        draft = tables.add(tool, key, shape.fields, shape.path)
    parts = _record_selection(tool, shape, draft, evidence)
    for use, record in shape.shown:
        if key_text := key_in(draft, shape, use, record):
            draft.records[key_text] = record | draft.records.get(key_text, {})
    if shape.node:
        parts["each"] = _item_template(shape)
    draft.fields += [name for name in shape.fields if name not in draft.fields]
    if shape.path:
        parts["returns"] = _envelope_template(shape, [use.scope for use in shape.uses])
    return parts


def _is_only_text(shape: ResultShape) -> bool:
    """Return whether each result is a text in a wrapper, as `{"output": "..."}` is."""
    values = [record.get(shape.fields[0]) for _, record in shape.shown]
    is_text = all(isinstance(value, str) for value in values) and any(map(naming.is_prose, values))
    return is_text and len(shape.fields) == 1 and not shape.many


def _record_selection(
    tool: str, shape: ResultShape, draft: TableDraft, evidence: Evidence
) -> RuleParts:
    """Learn how a tool selects its records: by key, or by filtering the table."""
    uses = evidence.accepted(tool)
    key = [USER_KEY] if draft.is_keyed_by_user else key_arguments(draft, shape)
    if not shape.many and key and {*possible_key_arguments(shape.uses)} <= {*key}:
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
    if not possible_key_arguments(uses) and not parts["where"]:
        parts["per_user"] = _may_depend_on_user(uses)
    else:
        parts["per_user"] = _differs_by_user(uses) and "context" not in as_text(parts["where"])
    return parts


def _page_size(shape: ResultShape, argument: str | None) -> int | None:
    """Return the size of the results that say there are more, unless another result is longer."""
    sizes = {use: len(shape.items(use)) for use in shape.uses if argument not in use.args}
    cut = {size for use, size in sizes.items() if shape.has_more(use)}
    return max(cut) if cut and max(cut) == max(sizes.values()) else None


def learn_value_reader(
    tool: str, shape: ResultShape, tables: Tables, evidence: Evidence
) -> RuleParts:
    """Learn the rule of a tool that shows no whole records.

    It may show a record's id, a part of a record, passages of text, or no state at all.
    """
    uses = evidence.accepted(tool)
    if not uses:  # its replies are unclear, so only a recording can answer
        return {"touches": "nothing", "per_user": True}
    if all(map(is_conversational, uses)):
        return _conversational_rule(uses)
    if parts := learn_series(uses):
        return parts
    if _is_constant(tool, evidence):
        is_sure = len({use.conversation.user for use in uses}) >= MIN_CONSTANT_SUPPORT
        constant = literal_template(uses[0].result)
        return {"touches": "nothing", "returns": constant if is_sure else {GUESS: constant}}
    for draft in tables.drafts.values() if shape.uses else ():
        if (
            parts := learn_field_choice(shape.uses, draft)
            or _field_reader(shape, draft)
            or _id_finder(shape, draft, uses)
        ):
            return parts
    if parts := _passage_search(tool, shape, tables, uses):
        return parts
    cases = [Case(use, use.scope, use.result) for use in uses]
    if is_computed(cases):
        return {"touches": "nothing", "returns": learn_template(cases)}
    per_user = _differs_by_user(uses) or not any(use.args for use in uses)
    return {"touches": "nothing", "per_user": per_user}


def _conversational_rule(uses: list[ToolUse]) -> RuleParts:
    """Learn the fixed reply to a thought or a handoff. A sub-agent's answer cannot be learned."""
    if any(use.call in use.conversation.delegating for use in uses):
        return {"touches": "nothing"}
    return {
        "touches": "nothing",
        "returns": learn_template([Case(u, u.scope, u.result) for u in uses]),
    }


def _field_reader(shape: ResultShape, draft: TableDraft) -> RuleParts | None:
    """Learn a tool that takes a key and returns some fields of that record."""
    arguments = possible_key_arguments(shape.uses)
    if len(arguments) != 1 or len(draft.key) != 1:
        return None
    cases = [
        Case(use, use.scope | {"record": record}, use.result)
        for use in shape.uses
        if (record := draft.records.get(as_text(use.args[arguments[0]])))
    ]
    template = learn_template(cases) if cases else None
    shown = referenced(template, "record") - {*draft.key}
    if not shown or "unknown" in as_text(template) or GUESS in as_text(template):
        return None
    return {"reads": draft.name, "key": arguments, "returns": template}


def _id_finder(shape: ResultShape, draft: TableDraft, uses: list[ToolUse]) -> RuleParts | None:
    """Learn a tool that returns the key of a record, or the keys of several."""
    if len(draft.key) != 1 or draft.is_keyed_by_user:
        return None
    lone = shape.fields if len(shape.fields) == 1 and not shape.many else []
    shape = ResultShape(shape.uses, (*shape.path, *lone))
    keys = [shape.payload(use) if shape.many else [shape.payload(use)] for use in shape.uses]
    found: Results = [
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
    returns = _envelope_template(
        shape, [use.scope for use in shape.uses], None if shape.many else each
    )
    parts |= {"lists": draft.name, "each": each} if shape.many else {"finds": draft.name}
    parts |= {"per_user": not parts["where"] and _may_depend_on_user(uses), "sorted_by": None}
    return parts | ({} if returns == RECORDS else {"returns": returns})


def _passage_search(
    tool: str, shape: ResultShape, tables: Tables, uses: list[ToolUse]
) -> RuleParts | None:
    """Learn a tool that takes a free-text query and returns passages of text."""
    if shape.uses and not shape.many and shape.fields:  # one passage, with a title perhaps
        found: Results = [(use, shape.records(use)) for use in shape.uses]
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
    contained = [c for c in parts["where"] if c.startswith(("contains(", "has_phrase("))]
    if contained and "searches" not in parts:
        [parts["searches"]] = referenced(f"${{{contained[0]}}}", "args")
        parts["where"].remove(contained[0])
    asked = [use.args.get(parts.get("searches", "")) for use in uses]
    # Another path, id or date gets another text, not the nearest one.
    if not mostly(map(_is_free_text, asked), 0.5):
        return None
    draft = tables.add(tool, [], list(found[0][1][0]))
    parts |= {"lists": draft.name, "each": each} if shape.many else {"finds": draft.name}
    returns = _envelope_template(
        shape, [use.scope for use in shape.uses], None if shape.many else each
    )
    return parts | {"per_user": _differs_by_user(uses), "sorted_by": None, "returns": returns}


def _is_constant(tool: str, evidence: Evidence) -> bool:
    """Return whether a tool gave several users the same answer, which is then nobody's own data."""
    uses = evidence.accepted(tool)
    result = uses[0].result
    if any(use.args for use in uses) or count_distinct(use.result for use in uses) > 1:
        return False
    about = naming.table_name(naming.tool_subject(tool))
    is_written = any(
        naming.suggests_action(other) and naming.table_name(naming.tool_subject(other)) == about
        for other in evidence.uses
    )
    return (
        len({use.conversation.user for use in uses}) > 1
        and not is_written
        and not (naming.is_first_person(tool) or naming.is_balance(tool))
        and len(dump_json(result)) <= _MAX_CONSTANT_LENGTH
        and result not in ([], {}, None)
        and not looks_personal(result)
        and not _may_be_one_persons(uses)
    )


def _may_be_one_persons(uses: list[ToolUse]) -> bool:
    """Return whether an answer may be personal, given that all its callers may be one person.

    Conversations that name no user could all be the same user's.
    """
    if len({use.conversation.context.caller.get("user_id") for use in uses} - {None}) > 1:
        return False
    names = {place.name for place in places({"record": {"": uses[0].result}}, deepest=8)}
    is_keyed = any(naming.words(name)[-1:] == ("id",) for name in names)
    few = len({use.conversation for use in uses}) < 3
    return any(map(naming.is_about_a_person, names)) or (is_keyed and few)


def _may_depend_on_user(uses: list[ToolUse]) -> bool:
    """Return True unless different users were seen to get the same answer."""
    users: dict[str, set[str]] = defaultdict(set)
    for use in uses:
        users[dump_json([use.args, use.result])].add(use.conversation.user)
    return _differs_by_user(uses) or all(len(found) == 1 for found in users.values())


def _differs_by_user(uses: list[ToolUse]) -> bool:
    """Return whether named users mostly got different answers to the same question."""
    answers: dict[str, dict[str, str]] = defaultdict(dict)
    for use in uses:
        if caller := use.conversation.context.caller:
            answers[dump_json(use.args)].setdefault(dump_json(caller), dump_json(use.result))
    shared = [by_user for by_user in answers.values() if len(by_user) > 1]
    return mostly((len({*by_user.values()}) > 1 for by_user in shared), 0.6)


def _is_free_text(value: Json) -> bool:
    """Return whether a value has several words, or is in a script that does not space them."""
    return (
        isinstance(value, str)
        and not (naming.is_date(value) or "/" in value)
        and (" " in value.strip() or any(ord(letter) > 0xE00 for letter in value))
    )


def _envelope_template(
    shape: ResultShape, scopes: list[dict[str, Json]], inside: Json = None, depth: int = 0
) -> Json:
    """Learn the template of everything that surrounds the records in a result."""
    if depth == len(shape.path):
        return inside or (RECORDS if shape.many else RECORD)
    outer = replace(shape, path=shape.path[:depth])
    cases = [
        Case(
            use, scope | ({"records": shape.payload(use)} if shape.many else {}), outer.payload(use)
        )
        for use, scope in zip(shape.uses, scopes, strict=True)
    ]
    return {
        literal(name): _envelope_template(shape, scopes, inside, depth + 1)
        if name == shape.path[depth]
        else learn_template([case.part(name) for case in cases], name)
        for name in usual_keys([case.value for case in cases if isinstance(case.value, dict)])
    }


def _item_template(shape: ResultShape) -> Json:
    """Learn the template of a list item that wraps its record, as `{cursor, node}` does."""
    cases = [
        Case(use, use.scope | {"record": item[shape.node or ""]}, item)
        for use in shape.uses
        for item in shape.items(use)
    ]
    return {
        literal(name): RECORD
        if name == shape.node
        else learn_template([case.part(name) for case in cases], name)
        for name in usual_keys([case.value for case in cases])
    }
