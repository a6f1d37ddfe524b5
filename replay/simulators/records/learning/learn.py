"""Learns rules from conversations: first readers and their tables, then writers, then refusals.

A tool keeps a rule only if the rule reproduces its calls. A missing rule makes a verdict unknown,
whereas a wrong rule would make it wrong.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from afterrun.model import naming
from afterrun.model.tool_status import is_accepted, is_refusal
from afterrun.model.values import Json, as_text, dump_json, same
from afterrun.replay.simulators.records.expressions import RECORD, RECORDS
from afterrun.replay.simulators.records.learning.declared import with_unused_arguments
from afterrun.replay.simulators.records.learning.evidence import Conversation, Evidence, mostly
from afterrun.replay.simulators.records.learning.filters import learn_hidden_records
from afterrun.replay.simulators.records.learning.history import WriteHistory
from afterrun.replay.simulators.records.learning.omissions import refine_list
from afterrun.replay.simulators.records.learning.parts import learn_count
from afterrun.replay.simulators.records.learning.readers import (
    learn_record_reader,
    learn_value_reader,
)
from afterrun.replay.simulators.records.learning.refusals import (
    calls_with_state,
    learn_refusals,
    without_disproved,
)
from afterrun.replay.simulators.records.learning.roles import (
    ToolRoles,
    is_conversational,
    learn_marks,
)
from afterrun.replay.simulators.records.learning.tables import (
    ResultShape,
    TableDraft,
    Tables,
    shapes_of,
    split_by_record_kind,
)
from afterrun.replay.simulators.records.learning.untested import learn_untested
from afterrun.replay.simulators.records.learning.writers import WriterLearner
from afterrun.replay.simulators.records.recordings import recover_seed
from afterrun.replay.simulators.records.results import mark_statuses, observed_records
from afterrun.replay.simulators.records.rules import (
    Rule,
    Rules,
    Table,
    as_data,
    is_edited,
    signature,
)
from afterrun.replay.simulators.records.simulator import fidelity, rehearse_rules

# Data also changes for reasons that traces do not show, so a rule may miss one call in ten.
_MAX_MISSED = 0.1
_MAX_REFUSALS_MISSED = 0.5

_LINK_EXAMPLES = 200

CONVERSATIONS_PER_TOOL = 200
"""How many of the latest conversations that call a tool to learn from."""


def learn(
    conversations: Iterable[Conversation], kept: Rules, earlier: Rules | None = None
) -> Rules:
    """Return `kept`, plus rules for the tools that it has none for.

    Tables are named as in `earlier`. A tool whose calls fit no rule gets an empty one.
    """
    conversations = list(conversations)
    mark_statuses([conversation.calls for conversation in conversations], kept)
    evidence = Evidence(conversations)
    open_tools = [
        tool
        for tool, uses in sorted(evidence.uses.items())
        if kept[tool].is_empty and not all(use.refused for use in uses)
    ]
    rejected: set[str] = set()
    while True:  # other rules may have depended on a rejected one
        rules = _propose_rules(
            evidence, [t for t in open_tools if t not in rejected], kept, earlier
        )
        ruled = {tool for tool in open_tools if rules[tool].verb}
        failures = _verify(rules, ruled, evidence)
        if not failures.rejected:
            break
        rejected |= failures.rejected
    for tool in open_tools:
        rule, uses = rules[tool] if tool in ruled else Rule(), evidence.uses[tool]
        if tool in failures.may_refuse:
            rule.may_refuse = True
        if all(use.call in use.conversation.delegating and is_conversational(use) for use in uses):
            rule.sub_agent = True
        if is_edited(kept[tool]):  # a person gave it `real`, or the wording of its replies
            learned = {} if kept[tool].real and rule.written_table else as_data(rule)
            rules.tools[tool] = Rule.model_validate(learned | as_data(kept[tool]))
            continue
        rule.learned = signature(rule, len(uses), len({use.conversation for use in uses}))
        rules.tools[tool] = rule
    return rules


def _propose_rules(
    evidence: Evidence, open_tools: list[str], kept: Rules, earlier: Rules | None
) -> Rules:
    """Learn a rule for each of `open_tools` whose calls suggest one, without verifying it."""
    # The files simulator's table has the simulator's name.
    shapes, tables = shapes_of(evidence), Tables(evidence, earlier or kept, kept.claimed.values())
    _add_kept_tables(kept, evidence, tables)
    roles = ToolRoles(evidence, shapes)
    writes = {tool: roles.writes(tool) for tool in open_tools}
    parts = _learn_readers(
        [tool for tool in open_tools if writes[tool] is False], shapes, tables, evidence
    )

    def so_far() -> Rules:
        specs = {
            d.name: Table(key=[] if d.is_keyed_by_user else d.key, fields=d.fields)
            for d in tables.drafts.values()
        }
        made = {tool: _build_rule(found) for tool, found in parts.items()}
        return Rules(kept.tools | made, specs | kept.tables, kept.code)

    writers = {tool for tool in evidence.uses if writes.get(tool) or kept[tool].written_table}
    history = WriteHistory(evidence, so_far(), shapes, writers)
    # Learn creates first, because the other writers may change the records that they make.
    for tool in sorted(filter(writes.get, open_tools), key=lambda t: not naming.suggests_create(t)):
        accepted, refused = evidence.accepted(tool), [u for u in evidence.uses[tool] if u.refused]
        if found := WriterLearner(tool, accepted, refused, shapes[tool], tables, history).learn():
            parts[tool] = found

    rules = so_far()
    calls = calls_with_state(evidence, rules)
    for tool, found in parts.items():
        found |= learn_refusals(rules[tool], calls[tool])
        if rules[tool].lists:
            found["where"] += learn_hidden_records(calls[tool])
    rules, tools = so_far(), dict(kept.tools)
    for tool, found in parts.items():
        if rules[tool].lists and not rules[tool].searches:
            found |= refine_list(tool, rules, evidence, history)
    rules = so_far()
    for tool, found in parts.items():
        untested = rules[tool].untested + learn_untested(rules[tool], calls[tool], rules)
        lists = [t for t in parts if rules[t].lists and rules[t].lists == rules[tool].table]
        found["untested"] = without_disproved(untested, [c.listed for t in lists for c in calls[t]])
        fields = rules.table(rules[tool].table).fields
        found |= with_unused_arguments(_build_rule(found), evidence.declared.get(tool), fields)
        is_unexplained = rules[tool].touches and not (rules[tool].has_reply or rules[tool].series)
        tools[tool] = _build_rule((is_unexplained and learn_count(tool, rules, evidence)) or found)
    specs = {
        name: _build_table(d, tables, history)
        for name, d in tables.drafts.items()
        if d.fields or d.key
    }
    return Rules(tools, specs | kept.tables, kept.code)


def _learn_readers(
    tools: list[str], shapes: dict[str, ResultShape], tables: Tables, evidence: Evidence
) -> dict[str, Json]:
    """Learn the rules of the tools that only read, and add their tables to `tables`."""

    def rank(reader: tuple[str, ResultShape]) -> tuple[bool, bool, int]:
        """Put first the fullest read by key, because a table's first reader defines its records."""
        _, shape = reader
        return (
            shape.many or not any(use.args for use in shape.uses),
            not any(map(naming.is_id_name, shape.echoes.values())),
            -len(shape.fields),
        )

    showing = [tool for tool in tools if not all(map(is_conversational, evidence.accepted(tool)))]
    kinds = sorted(
        ((tool, kind) for tool in showing for kind in split_by_record_kind(shapes[tool])), key=rank
    )
    learned = [(t, kind, learn_record_reader(t, kind, tables, evidence)) for t, kind in kinds]
    parts: dict[str, Json] = {}
    for tool, kind, found in learned:
        if not found:
            continue
        # Only now are all the fields known: a later reader may have shown more of them.
        draft = tables.drafts[found.get("reads") or found.get("finds") or found["lists"]]
        found["fields"] = [] if {*kind.fields} >= {*draft.fields} else kind.fields
        found["marks"] = learn_marks(tool, kind)
        first = parts.setdefault(tool, found)
        if first.get("reads", draft.name) != draft.name:
            first.setdefault("also", []).append({"reads": draft.name, "fields": found["fields"]})
    for tool in (t for t in tools if t not in parts and not learn_marks(t, shapes[t])):
        parts[tool] = learn_value_reader(tool, shapes[tool], tables, evidence)
    return parts


def _add_kept_tables(kept: Rules, evidence: Evidence, tables: Tables) -> None:
    """Add the tables of the kept rules, so that newly learned tools can share them."""
    for tool, rule in kept.tools.items():
        for name in filter(None, (one.table for one in rule.by_table)):
            spec = kept.table(name)
            tables.drafts.setdefault(
                name, TableDraft(name, spec.key or rule.key, list(spec.fields))
            )
            tables.drafts[name].key_names.update(rule.key)
        for use in evidence.uses.get(tool, []):
            for seen in observed_records(use.call, kept, use.scope):
                draft = tables.drafts[seen.table]
                draft.records[seen.key] = seen.fields | draft.records.get(seen.key, {})
                if seen.whole and not draft.fields:
                    draft.fields = list(seen.fields)


def _build_rule(parts: dict[str, Json]) -> Rule:
    """Make a rule from its parts, leaving out those that equal the defaults."""
    usual = RECORDS if parts.get("lists") else RECORD if not parts.get("deletes") else None
    short = {
        name: [{k: v for k, v in one.items() if v} for one in value] if name == "also" else value
        for name, value in parts.items()
        if (value if name != "returns" else value != usual or parts.get("touches"))
        if (name, value) != ("each", RECORD)
    }
    return Rule.model_validate(short)


def _build_table(draft: TableDraft, tables: Tables, history: WriteHistory) -> Table:
    parts = {
        "key": [] if draft.is_keyed_by_user else draft.key,
        "fields": draft.fields,
        "links": _learn_links(draft, list(tables.drafts.values())),
        "per_user": _is_per_user(draft, history),
    }
    table = Table.model_validate({name: value for name, value in parts.items() if value})
    table.learned = signature(table)
    return table


def _learn_links(draft: TableDraft, drafts: list[TableDraft]) -> dict[str, str]:
    """Map each path in a table's records that holds another record's key to that record's table."""
    values: dict[tuple[str, ...], list[Json]] = defaultdict(list)
    for record in list(draft.records.values())[:_LINK_EXAMPLES]:
        for path, value in _paths(record, ()):
            values[path].append(value)
    links = {}
    for path, found in values.items():
        for other in (d for d in drafts if d.key and not d.is_keyed_by_user):
            if not (other is draft and path == tuple(draft.key)) and _points_to(
                path[-1], found, other
            ):
                links[".".join(path)] = other.name
                break
    return links


def _paths(value: Json, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Json]]:
    """Yield the values in a record with their paths. In a path, `*` stands for an id."""
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, path)
        return
    if path and value is not None:
        yield path, value
    if isinstance(value, dict) and len(path) < 3:
        for name, item in value.items():
            is_key = isinstance(item, dict) and name in item.values()
            is_key = is_key or (not name.isidentifier() and naming.looks_like_id(name))
            if "." not in name:
                yield from _paths(item, (*path, "*" if is_key else name))


def _points_to(name: str, values: list[Json], other: TableDraft) -> bool:
    """Return whether a field with this name and these values holds keys of the other table."""
    if len(other.key) > 1:
        return mostly(isinstance(value, dict) and value.keys() >= {*other.key} for value in values)
    if not mostly(type(value) in (str, int) for value in values):
        return False
    is_named = other.is_named_by(name) or naming.subject(name) == naming.subject(other.name)
    hits = {as_text(value) for value in values} & other.records.keys()
    if is_named:
        return bool(hits) or naming.words(name)[-1] in ("id", "ids", naming.words(other.key[0])[-1])
    # Tables with sequential ids share many of them by chance.
    is_coded = all(
        naming.looks_like_id(v) and not re.fullmatch(r"0*\d{1,6}", str(v)) for v in values
    )
    return is_coded and len(hits) >= 0.1 * len(set(values))


def _is_per_user(draft: TableDraft, history: WriteHistory) -> bool:
    """Return whether different users mostly saw quite different records under the same key."""
    by_key: dict[str, dict[str, Json]] = defaultdict(dict)
    for conversation, observations in history.observations.items():
        for _, seen in observations if conversation.context.caller else ():
            if seen.table == draft.name and seen.whole:
                by_key[seen.key].setdefault(dump_json(conversation.context.caller), seen.fields)
    fields = [name for name in draft.fields if name not in draft.key]
    pairs = [list(views.values())[:2] for views in by_key.values() if len(views) > 1]
    return draft.is_keyed_by_user or mostly(
        (
            2 * sum(not same(one.get(f), other.get(f)) for f in fields) > len(fields)
            for one, other in pairs
        ),
        0.6,
    )


@dataclass
class _Failures:
    rejected: set[str]
    """The tools whose rules answer too many of their own calls wrongly."""
    may_refuse: set[str]
    """The tools whose rules get the effect right, but accept calls that were refused."""


def _verify(rules: Rules, tools: set[str], evidence: Evidence) -> _Failures:
    """Replay the recorded calls against the rules, and find the rules that get too many wrong."""
    rules = replace(rules, code=None)
    missed: Counter[str] = Counter()
    refusals_missed: Counter[str] = Counter()
    for conversation in evidence.conversations:
        calls, context = conversation.calls, conversation.context
        seed = recover_seed([], calls, rules, context)
        writers: list[str] = []
        blamed: set[int] = set()
        for call, answer in rehearse_rules(calls, seed, rules, context, conversation.user_text):
            rule = rules[call.name]
            is_wrong = fidelity(answer, call) == "wrong"
            if is_wrong and is_refusal(call):
                refusals_missed[call.name] += 1
            elif is_wrong and (rule.written_table or not rule.table):
                missed[call.name] += answer.source != "recorded"
            elif is_wrong and writers:
                # A read only shows the state, so the fault lies with the write before it.
                own = [at for at, w in enumerate(writers) if rules[w].table == rule.table]
                at = own[-1] if own else len(writers) - 1
                missed[writers[at]] += at not in blamed
                blamed.add(at)
            if rule.written_table and is_accepted(call):
                writers.append(call.name)
    refusing = {
        t: refusals_missed[t] / len(evidence.uses[t]) for t in tools if rules[t].written_table
    }
    return _Failures(
        {t for t in tools if missed[t] > _MAX_MISSED * len(evidence.accepted(t))}
        | {tool for tool, share in refusing.items() if share > _MAX_REFUSALS_MISSED},
        {tool for tool, share in refusing.items() if share > _MAX_MISSED},
    )
