"""Reads evals/tools.yaml, and writes what was learned into it without undoing a person's edits."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from afterrun.model.values import Json
from afterrun.project import yaml_files
from afterrun.project.yaml_files import Section, YamlFile
from afterrun.replay.simulators.records.rules import VERBS, Learned, Rule, Rules, Table

_HEADER = """\
# What each tool does to state, learned from recorded calls. Correct whatever is wrong:
# learning again leaves an entry that you have edited as it is.
"""
_ORDER = [
    *VERBS,
    *("real", "key", "where", "implied", "searches", "sorted_by", "limit", "limit_argument"),
    *("per_user", "when", "refuses", "may_refuse", "untested", "sets", "appends", "removes"),
    *("edits", "also", "unexplained", "ignores", "fields", "links", "each", "returns"),
    *("not_found", "learned"),
]


class _RulesFile(Section):
    format: Literal[1] = 1
    tables: dict[str, Table | None] = {}
    tools: dict[str, Rule | None] = {}


def load_rules(path: Path) -> Rules:
    found = YamlFile.read(path).parse(_RulesFile) if path.exists() else _RulesFile()
    code = path.with_suffix(".py")
    return Rules(
        {name: rule or Rule() for name, rule in found.tools.items()},
        {name: table or Table() for name, table in found.tables.items()},
        (code, code.read_bytes()) if code.is_file() else None,
    )


def is_edited(entry: Rule | Table) -> bool:
    if isinstance(entry, Rule) and entry.model_fields_set <= {"learned"}:
        return False
    return entry.learned is None or entry.learned.digest != _digest(entry)


def edited_part(rules: Rules) -> Rules:
    tools = {name: rule for name, rule in rules.tools.items() if is_edited(rule)}
    tables = {name: table for name, table in rules.tables.items() if is_edited(table)}
    return Rules(tools, tables, rules.code)


def rules_version(rules: Rules) -> str:
    """Of all that can change an outcome. How much evidence a rule has cannot."""
    tools = {name: _digest(rule) for name, rule in rules.tools.items() if rule.model_fields_set}
    parts = [tools, {name: _digest(table) for name, table in rules.tables.items()}]
    code = rules.code[1].replace(b"\r", b"") if rules.code else b""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode() + code).hexdigest()[:8]


def signature(entry: Rule | Table, calls: int = 0, conversations: int = 0) -> Learned:
    counts = {"calls": calls, "conversations": conversations} if calls else {}
    return Learned(**counts, digest=_digest(entry))


def save_rules(path: Path, rules: Rules) -> None:
    """Only the values that differ are replaced, so the file keeps its comments and its order."""
    known = load_rules(path)
    existing = yaml_files.editor().load(path.read_bytes()) if path.exists() else None
    document = existing or {"format": yaml_files.FORMAT}
    changed = False
    for section in ("tables", "tools"):
        for name, entry in getattr(rules, section).items():
            old = getattr(known, section).get(name)
            if old is None or as_data(old) != as_data(entry):
                document[section] = document.get(section) or {}
                document[section][name] = _updated(document[section].get(name), as_data(entry))
                changed = True
    if changed:
        yaml_files.write(path, document, "" if existing else _HEADER)


def as_data(entry: Section) -> dict[str, Json]:
    data = {}
    for name in sorted(entry.model_fields_set, key=lambda n: (n not in _ORDER, _position(n))):
        value = getattr(entry, name)
        if isinstance(value, Section):
            value = as_data(value)
        elif name in ("also", "refuses"):
            value = list(map(as_data, value))
        elif name == "edits":
            value = {field: as_data(edit) for field, edit in value.items()}
        elif name in ("key", "where", "untested") and isinstance(value, list) and len(value) == 1:
            [value] = value
        data[name] = value
    return data


def _position(name: str) -> int:
    order = [*_ORDER, "error", "result", "calls", "conversations", "digest"]
    return order.index(name)


def _updated(written: Any, data: dict[str, Json]) -> Any:
    if not written:
        return {name: yaml_files.compact(value) for name, value in data.items()}
    for name in written.keys() - data.keys():
        del written[name]
    for at, (name, value) in enumerate(data.items()):
        if name not in written:
            written.insert(at, name, yaml_files.compact(value))
        elif written[name] != value:
            written[name] = yaml_files.compact(value)
    return written


def _digest(entry: Rule | Table) -> str:
    data = {name: value for name, value in as_data(entry).items() if name != "learned"}
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:6]
