"""Presumes what a tool does from its declared name, description and schema.

A changed agent often calls a tool that no stored trace called. A presumption must fit a known
table, and all that it answers or sets is marked as a guess.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from afterrun.model import naming
from afterrun.model.outcome import Record
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import Json
from afterrun.replay.simulators.records.expressions import (
    GUESS,
    RECORD,
    UNKNOWN,
    literal,
    path_expression,
    placeholder,
)
from afterrun.replay.simulators.records.learning.evidence import (
    Conversation,
    Place,
    RuleParts,
    places,
)
from afterrun.replay.simulators.records.learning.tables import TableDraft
from afterrun.replay.simulators.records.results import observed_records
from afterrun.replay.simulators.records.rules import (
    EVERY_FIELD,
    Rule,
    Rules,
    as_data,
    is_edited,
    signature,
)

_EFFECT = re.compile(
    r"(?<!\bthe )(?<!\ba )(?<!\ban )"  # after which the word is a noun
    r"\b(?:mark|creat|updat|delet|remov|chang|modif|sav|writ|consum|lock|claim|charg|reserv|clear"
    r"|increment|reset|execut|trigger|generat|send|add|set|run|log|start|stor)"
    r"(?:e|es|s|y|ies|ing)?\b(?! (?:of|date|time)\b)|\b(?:is|are|be) (?:\w+ )?"
    r"(?:marked|removed|deleted|consumed|locked|charged|logged|sent)\b|side.effect",
    re.IGNORECASE,
)
_NEW_STATUS = re.compile(r"""\bstatus\b[^.]{0,40}\bto ['"`]([^\W\d][\w ()-]{0,30})['"`]""")
_MAX_DESCRIPTION_LENGTH = 4000
# A tool that this many calls left unexplained does something that its name does not say.
_MAX_UNEXPLAINED_CALLS = 3


def with_presumptions(rules: Rules, conversations: Iterable[Conversation]) -> Rules:
    """Return the rules, with `presumed` for each declared tool that has no rule of its own."""
    declared: dict[str, ToolDefinition] = {}
    examples: dict[str, Record] = {}
    for conversation in conversations:
        declared = {tool.name: tool for tool in conversation.tools} | declared
        plain = replace(conversation, calls=rules.plain(conversation.calls))
        for use in plain.uses:
            if rules[use.call.name].table not in examples:
                for seen in observed_records(use.call, rules, use.scope):
                    examples |= {seen.table: seen.fields} if seen.whole else {}
    tools = dict(rules.tools)
    for name, tool in declared.items():
        old = rules[name]
        if name not in tools or not old.is_empty or is_edited(old) or old.sub_agent:
            continue
        calls = old.learned.calls if old.learned else 0
        found = _Presumption(tool, rules, examples)
        parts = found.write() if calls <= _MAX_UNEXPLAINED_CALLS else None
        if not calls:  # calls that do not show it to be a read count against that
            parts = found.handoff() or found.read() or parts
        tools[name] = Rule.model_validate({"presumed": parts} if parts else {})
        if old.learned:
            tools[name].learned = signature(tools[name], calls, old.learned.conversations)
    return replace(rules, tools=tools)


def declared_arguments(tool: ToolDefinition | None) -> dict[str, Json]:
    """Return the schema of each argument of a declared tool."""
    schema = tool.parameters if tool else None
    found = schema.get("properties") if isinstance(schema, dict) else None
    return {
        name: one if isinstance(one, dict) else {}
        for name, one in (found.items() if isinstance(found, dict) else ())
    }


def with_unused_arguments(rule: Rule, tool: ToolDefinition | None, fields: list[str]) -> RuleParts:
    """Return what a learned rule gains from declared arguments that are named after fields."""
    unused = [n for n in declared_arguments(tool) if n not in rule.arguments_known and n in fields]
    if not unused or "*" in rule.arguments_known:
        return {}
    if rule.lists:
        where = [f"{path_expression('record', [n])} == {_argument(n)}" for n in unused]
        unsure = as_data(rule.unsure) | {"arguments": rule.unsure.arguments + unused}
        return {"where": rule.where + where, "unsure": unsure}
    copies = any(template == placeholder(_argument(name)) for name, template in rule.sets.items())
    if rule.updates and copies:
        return {
            "sets": rule.sets | {literal(n): {GUESS: placeholder(_argument(n))} for n in unused}
        }
    return {}


def _argument(name: str) -> str:
    return path_expression("args", [name])


@dataclass
class _Presumption:
    """Works out a rule for one declared tool."""

    tool: ToolDefinition
    rules: Rules
    examples: dict[str, Record]
    """A record of each table."""

    @cached_property
    def _arguments(self) -> list[str]:
        return list(declared_arguments(self.tool))

    @cached_property
    def _description(self) -> str:
        return (self.tool.description or "")[:_MAX_DESCRIPTION_LENGTH]

    @property
    def _is_generic(self) -> bool:
        """Return whether an argument may hold a program, or choose what the tool does."""
        probes = dict.fromkeys(self._arguments, "GET")
        return any(
            naming.holds_a_program({name: "f(x)"}) or naming.chooses_the_operation(name, value)
            for name, value in probes.items()
            if not naming.is_id_name(name) or name == "code"
        )

    def handoff(self) -> RuleParts | None:
        call = ToolCall(self.tool.name, dict.fromkeys(self._arguments, ""))
        return {"touches": "nothing", "returns": {GUESS: "ok"}} if naming.is_handoff(call) else None

    def read(self) -> RuleParts | None:
        """Presume a read if both the name and the description say so, and neither says more."""
        name, opening = self.tool.name, " ".join(naming.words(self._description)[:1])
        is_described = opening in ("return", "returns") or any(
            map(naming.suggests_read, (opening, opening[:-1], opening[:-2]))
        )
        if not (naming.suggests_read_only(name) and is_described) or self._is_generic:
            return None
        if _EFFECT.search(self._description):
            return None
        if self._arguments == ["expression"] and "math" in self._description.lower():
            return {"touches": "nothing", "returns": {GUESS: "${arithmetic(args.expression)}"}}
        table = naming.table_name(naming.tool_subject(name))
        return self._query(table) or {"touches": "nothing"}

    def _query(self, table: str) -> RuleParts | None:
        """Presume a read of the table that the tool is named after, by its key or its fields."""
        if table not in self.examples or not self._arguments:
            return None
        name, spec = self.tool.name, self.rules.table(table)
        purpose = naming.purpose_words(name)
        if len(self._arguments) == 1 and self._names_key(self._arguments[0], table):
            is_whole = {*purpose[1:]} <= {*naming.subject(table), "details", "info"}
            whole = {"reads": table, "key": self._arguments, "returns": {GUESS: RECORD}}
            return whole if is_whole else None
        fields = {argument: self._field_for(argument, table) for argument in self._arguments}
        where = [f"{p.formula} == {_argument(a)}" for a, p in fields.items() if p]
        if len(where) < len(fields) or len(spec.key) != 1:
            return None
        if naming.words(table)[-1] in purpose:  # the plural
            return {"lists": table, "where": where}
        shown = placeholder(path_expression("record", spec.key)) if "id" in purpose else RECORD
        return {"finds": table, "where": where, "returns": {GUESS: shown}}

    def write(self) -> RuleParts | None:
        """Presume a write to the one record that the tool is named after and takes the key of."""
        name = self.tool.name
        targets = [
            (table, argument)
            for table in self.examples
            for argument in self._arguments
            if self._names_key(argument, table) and naming.mentions(name, table)
        ]
        if len(targets) != 1 or not self._description or self._is_generic:
            return None
        [(table, key)] = targets
        adds = naming.suggests_create(name) or naming.suggests_send(name)
        if adds or not naming.suggests_definite_action(name, key):
            return None
        others = [argument for argument in self._arguments if argument != key]
        ignored = [a for a in others if naming.is_comment(a) and self._is_free_text(a)]
        rest = [argument for argument in others if argument not in ignored]
        sets = self._copied(rest, table) if naming.suggests_update(name) else None
        parts = {
            "updates": table,
            "key": key,
            "may_refuse": True,
            "untested": self._untested(table, rest),
            "sets": sets or {EVERY_FIELD: UNKNOWN} | self._new_status(table),
            "also": [] if sets else self._linked(table, key),
            "unexplained": [] if sets else rest,
            "ignores": ignored,
        }
        return {name: value for name, value in parts.items() if value}

    def _linked(self, table: str, key: str) -> list[RuleParts]:
        """Return unknown changes to the records that this one points to, as a refund makes."""
        own = f"lookup({table!r}, {_argument(key)})"
        return [
            {
                "updates": other,
                "key": placeholder(path_expression(own, [name])),
                "sets": {EVERY_FIELD: UNKNOWN},
            }
            for name, other in self.rules.table(table).links.items()
            if name in self.examples[table] and len(self.rules.table(other).key) == 1
        ]

    def _is_free_text(self, argument: str) -> bool:
        schema = declared_arguments(self.tool)[argument]
        return "enum" not in schema and not re.search("'.+' or '", str(schema.get("description")))

    def _names_key(self, argument: str, table: str) -> bool:
        spec = self.rules.table(table)
        names = {n for rule in self.rules.tools.values() if rule.reads == table for n in rule.key}
        draft = TableDraft(table, spec.key, spec.fields, key_names=names)
        return len(spec.key) == 1 and (draft.is_named_by(argument) or [argument] == spec.key)

    def _fields(self, table: str) -> list[Place]:
        return [place for place in places({"record": self.examples[table]}) if place.is_plain]

    def _field_for(self, argument: str, table: str) -> Place | None:
        named = [p for p in self._fields(table) if naming.same_field(argument, p.name)]
        return named[0] if len(named) == 1 and not named[0].is_column else None

    def _copied(self, arguments: list[str], table: str) -> dict[str, Json] | None:
        """Return the `sets` of an update, if each of its arguments is named after one field."""
        sets: dict[str, Json] = {}
        for argument in arguments:
            place = self._field_for(argument, table)
            if place is None or isinstance(place.value, list):  # a list may be added to
                return None
            value, (outer, *inner) = {GUESS: placeholder(_argument(argument))}, place.path[:2]
            if len(place.path) > 2:
                return None
            if inner:
                sets.setdefault(literal(str(outer)), {EVERY_FIELD: {}})[literal(place.name)] = value
            else:
                sets[literal(place.name)] = value
        return sets

    def _status(self, table: str) -> Place | None:
        return next((p for p in self._fields(table) if p.is_status and len(p.path) == 1), None)

    def _new_status(self, table: str) -> dict[str, Json]:
        status, said = self._status(table), _NEW_STATUS.search(self._description)
        return {literal(status.name): {GUESS: said[1]}} if status and said else {}

    def _untested(self, table: str, arguments: list[str]) -> list[str]:
        """Return the conditions under which the tool may well refuse.

        `cancel_pending_order` names the status that it needs. Otherwise a state in which another
        write to the table is refused may stop this one too.
        """
        named, status = naming.words(self.tool.name), self._status(table)
        noun = next((at for at, word in enumerate(named) if naming.mentions(word, table)), 0)
        if status and noun == 2 and named[1] in naming.words(self._description):
            states = [f"lower({status.formula}) != {named[1]!r}"]
        else:
            others = (rule for rule in self.rules.tools.values() if rule.written_table == table)
            conditions = (c for r in others for c in [*r.untested, *(x.when for x in r.refuses)])
            states = [c for c in conditions if c.startswith("record.") and "args" not in c]
        ids = [name for name in arguments if naming.words(name)[-1:] in (("id",), ("ids",))]
        return [*dict.fromkeys(states), *(f"made_up({_argument(name)})" for name in ids)]
