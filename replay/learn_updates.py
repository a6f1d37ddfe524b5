"""Recognises a tool that sets fields of one record."""

import re
from collections.abc import Iterator

from afterrun.model.values import Json, as_text, leaves, same
from afterrun.replay import naming
from afterrun.replay.evidence import Evidence, Sample, always_passed, commonest
from afterrun.replay.rules import Rule, Rules, reader_of
from afterrun.replay.templates import RECORD, generalise, reference, referenced

# `{"status": "updated"}` speaks of the call, even if the record has a status too.
_ACKNOWLEDGEMENTS = ("ok", "success", "successful", "updated", "changed", "modified", "saved")


def learn_update(tool: str, evidence: Evidence, rules: Rules) -> Rule | None:
    for key, table in _targets(tool, evidence, rules):
        samples = evidence.samples(tool, key, table, rules)
        reader = reader_of(rules, table)
        fields = {*(reader.fields if reader else ())}.union(
            *(read for sample in samples for read in (sample.before, sample.after) if read)
        )
        passed = list(dict.fromkeys(n for sample in samples for n in sample.arguments if n != key))
        # `refund(id, amount)` does not set the amount, whatever the argument is called.
        does_else = naming.says_it_reads(tool) or naming.says_it_acts(tool, key)
        sets = _set_by_name(passed, fields) if naming.says_it_updates(tool) or not does_else else {}
        seen, unexplained = _seen_changes(samples, key, fields, trust_replies=not sets)
        used = set(referenced(seen, "args"))
        sets = {f: t for f, t in sets.items() if used.isdisjoint(referenced(t, "args"))} | seen
        unused = [name for name in passed if name not in set(referenced(sets, "args"))]
        ignores = [name for name in unused if _makes_no_difference(name, samples, fields, sets)]
        # A call with an argument that is neither used nor ignored gets no answer from the rule.
        covered = [s for s in samples if s.arguments.keys().isdisjoint({*unused} - {*ignores})]
        if not sets or not covered:
            continue
        rule = Rule(updates=table, key=key, sets=sets)
        if not all(_agrees(rule, sample, fields) for sample in samples):
            continue
        returns, varying = _returns(rule, samples, fields)
        optional: dict[str, Json] = {
            "ignores": ignores,
            "estimated": sorted(varying | (unexplained - sets.keys())),
            "not_found": evidence.not_found(tool, reads=False),
        }
        return Rule(
            updates=table,
            key=key,
            sets=sets,
            returns=returns,
            **{name: value for name, value in optional.items() if value},
            learned_from=len(evidence.calls[tool]),
        )
    return None


def _targets(tool: str, evidence: Evidence, rules: Rules) -> Iterator[tuple[str, str]]:
    """The arguments that may be the key, each with its table, the likeliest first."""
    keys = always_passed(evidence.accepted(tool))
    tables = list(dict.fromkeys(rule.table for rule in rules.values() if rule.table))
    about_tool = naming.table_name(naming.subject(tool)[:1])
    for key in keys:
        about = naming.subject(key) if naming.is_id(key) else []
        named = naming.table_name(about) if about else about_tool
        # Ids of different tables can be equal, so names go first and shared values second.
        keyed_alike = [
            r.table
            for r in rules.values()
            if about and r.table and naming.subject(r.key or "") == about
        ]
        if naming.is_id(key) and (keyed_alike or named in tables):
            yield key, named if named in tables else keyed_alike[0]
            continue
        support = {
            table: sum(bool(s.before or s.after) for s in evidence.samples(tool, key, table, rules))
            for table in tables
            if not about or not _names_another(reader_of(rules, table), about)
        }
        if any(support.values()):
            yield key, max(support, key=lambda table: support[table])
        elif naming.is_id(key) and naming.says_it_updates(tool):
            yield key, named


def _names_another(reader: Rule | None, about: list[str]) -> bool:
    key = reader.key if reader and reader.key else ""
    return naming.is_id(key) and naming.subject(key) not in ([], about)


def _makes_no_difference(
    argument: str, samples: list[Sample], fields: set[str], sets: dict[str, Json]
) -> bool:
    if naming.is_comment(argument):
        return True
    witnessed = [s for s in samples if argument in s.arguments and s.before and _after(s, fields)]
    values = {as_text(sample.arguments[argument]) for sample in witnessed}
    # With one value seen, a constant may be what this very argument chose.
    enough = 1 if all(map(_uses_arguments, sets.values())) else 2
    numeric = any(type(sample.arguments[argument]) in (int, float) for sample in witnessed)
    return len(values) >= enough and values.isdisjoint(fields) and not numeric


def _after(sample: Sample, fields: set[str]) -> dict[str, Json] | None:
    """The whole record after the call, if a later read or the reply showed it."""
    is_record = isinstance(sample.result, dict) and fields and fields <= sample.result.keys()
    return sample.after or (sample.result if is_record else None)


def _set_by_name(passed: list[str], fields: set[str]) -> dict[str, Json]:
    """With no record ever read, each argument is taken for a field."""
    sets = {}
    for name in passed:
        own = [name.removeprefix("new_")]
        named = [field for field in sorted(fields) or own if naming.same_field(name, field)]
        # `address` may be the record's `delivery_address`, if it has no other.
        ending = [f for f in fields if naming.words(f)[-1:] == naming.words(name)[-1:]]
        if len(matches := named or ([] if naming.is_id(name) else ending)) == 1:
            sets[matches[0]] = reference("args", name)
    return sets


def _seen_changes(
    samples: list[Sample], key: str, fields: set[str], trust_replies: bool
) -> tuple[dict[str, Json], set[str]]:
    """The fields seen to change: those that the arguments or a constant explain, and the rest."""
    templates: dict[str, list[Json]] = {}
    for sample in samples:
        reply = sample.result if isinstance(sample.result, dict) else {}
        whole = _after(sample, fields) is not None
        arguments = {name: value for name, value in sample.arguments.items() if name != key}
        for field, value in (sample.after or reply).items():
            template = generalise(value, arguments, field)
            if sample.before is None or same(sample.before.get(field), value):
                continue
            about_the_call = sample.after is None and (
                field not in fields or as_text(value).lower() in _ACKNOWLEDGEMENTS
            )
            if not about_the_call and (whole or trust_replies or _uses_arguments(template)):
                templates.setdefault(field, []).append(template)
    explained = {f: found[0] for f, found in templates.items() if _is_steady(found)}
    if any(map(_uses_arguments, explained.values())):
        # Beside `country`, a new `currency` depends on it. A new status rarely does.
        explained = {
            field: template
            for field, template in explained.items()
            if _uses_arguments(template) or naming.is_status(field) or len(templates[field]) > 2
        }
    return explained, templates.keys() - explained.keys()


def _uses_arguments(template: Json) -> bool:
    return any(referenced(template, "args"))


def _is_steady(templates: list[Json]) -> bool:
    """Numbers, times and fresh ids come out differently next time, however few the samples."""
    literal = re.sub(r"\$\{?args\.\w+", "", " ".join(map(as_text, leaves(templates[0]))))
    if re.search(r"\d", literal) or isinstance(templates[0], list):
        return False
    if isinstance(templates[0], dict) and not all(map(_uses_arguments, leaves(templates[0]))):
        return False  # the rest of it is one record's own values
    return all(same(template, templates[0]) for template in templates)


def _agrees(rule: Rule, sample: Sample, fields: set[str]) -> bool:
    values = rule.values_set(sample.arguments, sample.before or {})
    after = _after(sample, fields)
    return after is None or all(same(after.get(field), value) for field, value in values.items())


def _returns(rule: Rule, samples: list[Sample], fields: set[str]) -> tuple[Json, set[str]]:
    """The template of the tool's reply, and the names in it whose values are only a guess."""
    templates = [_reply_template(rule, sample, fields) for sample in samples]
    usual = commonest(templates)
    if not isinstance(usual, dict):
        return usual, set()
    alike = [template for template in templates if isinstance(template, dict)]
    return usual, {
        name
        for name in usual
        if not all(same(template.get(name), usual[name]) for template in alike)
        or (len(alike) == 1 and usual[name] != [] and not _is_known(usual[name]))
    }


def _is_known(template: Json) -> bool:
    return any(referenced(template, "record")) or all(_is_steady([v]) for v in leaves(template))


def _reply_template(rule: Rule, sample: Sample, fields: set[str]) -> Json:
    known = sample.after or sample.before or {}
    record = known | rule.values_set(sample.arguments, known)

    def is_record(value: Json) -> bool:
        if not isinstance(value, dict) or not fields or value.keys() != fields:
            return False
        return not any(
            as_text(item).lower() in _ACKNOWLEDGEMENTS and not same(item, record.get(name))
            for name, item in value.items()
        )

    def template(name: str, value: Json) -> Json:
        general = generalise(value, sample.arguments, name)
        if is_record(value):
            return RECORD
        if name in record and same(record[name], value) and not _uses_arguments(general):
            return reference("record", name)
        return general

    if is_record(sample.result):
        return RECORD
    if isinstance(sample.result, dict):
        return {name: template(name, value) for name, value in sample.result.items()}
    return generalise(sample.result, sample.arguments)
