"""The records that a conversation points to: by naming them, or through its records' links."""

import re
from collections.abc import Iterator
from contextlib import suppress

from afterrun.model import naming
from afterrun.model.outcome import Record, RecordId
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.promote.gathered import Gathered
from afterrun.replay.simulators.records.expressions import NotThere
from afterrun.replay.simulators.records.mentions import bare
from afterrun.replay.simulators.records.scope import given
from afterrun.replay.simulators.records.sightings import key_of_record

_MOST_TOKENS = 200
# A shorter number, such as a house's, is some unrelated record's key too often.
_SHORTEST_NUMBER = 6
_NUMBER_AFTER_A_NOUN = re.compile(r"([^\W\d]+)\W{1,3}(?:(?:id|no|number|is)\W{1,3}){0,2}(\d+)\b")


class References:
    def __init__(self, gathered: Gathered, said: str) -> None:
        self._gathered, self._rules, self._said = gathered, gathered.rules, said
        tokens = [t for t in re.findall(r"\w(?:[\w.@+/-]*\w)?", said) if naming.looks_like_id(t)]
        labelled = [
            (name, as_text(leaf))
            for call in gathered.calls
            for name, value in given(call.arguments).items()
            for leaf in leaves(value)
            if naming.looks_like_id(leaf) or (naming.is_id_name(name) and type(leaf) in (str, int))
        ]
        labelled += _NUMBER_AFTER_A_NOUN.findall(said)[:_MOST_TOKENS]
        self._labelled = labelled
        user = list(filter(None, [gathered.setting.context.get("user_id")]))
        texts = [*tokens[:_MOST_TOKENS], *(text for _, text in labelled)]
        codes = [
            t
            for t in texts
            if naming.looks_like_id(t) and not (t.isdecimal() and len(t) < _SHORTEST_NUMBER)
        ]
        self._codes = set(map(bare, codes + user))
        self._own = {*gathered.seed} | {
            (naming.table_name(naming.subject(n)), text) for n, text in labelled
        }
        keys = [key for table, key in self._own if self._rules.table(table).key]
        self.values: set[str] = {*codes, *user, *(key.split("/")[0] for key in keys)}
        """What to look for in other transcripts."""

    def is_own_id(self, value: Json) -> bool:
        return bare(as_text(value)) in self._codes

    def names(self, found: RecordId, record: Record) -> bool:
        """By its key, or by a field that a tool looks records up by."""
        table, key = found
        spec = self._rules.table(table)
        if not spec.key and not spec.per_user:
            return False
        first, *rest = key.split("/")
        if found in self._own or (
            self.is_own_id(first)
            and not self._is_for_another_table(first, spec.key)
            and all(part in self._said for part in rest)
        ):
            return True
        lookups = [
            {*re.findall(r"record\.(\w+)\)? == ", " ".join(rule.where)), *rule.implied}
            for rule in self._rules.tools.values()
            if rule.table == table
        ]
        return any(
            (spec.links.get(name), as_text(record[name])) in self._own
            or (self.is_own_id(record[name]) and self._singles_out(table, record, name, fields))
            for fields in lookups
            for name in fields & record.keys()
        )

    def _is_for_another_table(self, value: str, key: list[str]) -> bool:
        """Tables that number their records alike: event 62 has nothing to do with email 62."""
        names = {name for name, text in self._labelled if bare(text) == bare(value)}
        keys = {name for spec in self._rules.tables.values() for name in spec.key}
        return bool(names) and names <= keys - {*key} and value not in self._said

    def _singles_out(self, table: str, record: Record, name: str, fields: set[str]) -> bool:
        """Strangers share a postcode or a coupon with the customer, but not an email."""
        if naming.is_id_name(name) and naming.words(name)[-1] != "code":
            return True
        own = self._gathered.seed.tables.get(table, {}).values()
        others = [as_text(record[other]) for other in (fields & record.keys()) - {name}]
        return not any(row.get(name) == record[name] for row in own) and all(
            self.is_own_id(value) or value.casefold() in self._said.casefold() for value in others
        )

    def linked_and_lacking(self) -> set[RecordId]:
        seed, linked = self._gathered.seed, set()
        for table, key in seed:
            for path, other in self._rules.table(table).links.items():
                for value in _at(seed.tables[table][key], path.split(".")):
                    with suppress(NotThere):
                        is_whole_key = isinstance(value, dict)
                        spec = self._rules.table(other)
                        linked.add(
                            (other, key_of_record(value, spec) if is_whole_key else as_text(value))
                        )
        return {found for found in linked if found not in seed or found in seed.partial}


def _at(value: Json, path: list[str]) -> Iterator[Json]:
    if isinstance(value, list):
        for item in value:
            yield from _at(item, path)
    elif not path and value is not None:
        yield value
    elif isinstance(value, dict) and path:
        for item in value.values() if path[0] == "*" else [value.get(path[0])]:
            yield from _at(item, path[1:])
