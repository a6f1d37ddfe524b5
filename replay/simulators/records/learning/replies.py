"""The templates of what a tool puts around its records."""

from dataclasses import replace

from afterrun.model.values import Json, same
from afterrun.replay.simulators.records.expressions import RECORD, RECORDS, literal
from afterrun.replay.simulators.records.learning.cases import Case
from afterrun.replay.simulators.records.learning.evidence import mostly, usual_keys
from afterrun.replay.simulators.records.learning.formulas import explain
from afterrun.replay.simulators.records.learning.shapes import Shape, is_acknowledgement
from afterrun.replay.simulators.records.learning.tables import Draft


def envelope(
    shape: Shape, scopes: list[dict[str, Json]], inside: Json = None, depth: int = 0
) -> Json:
    """The template of all that surrounds the records."""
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
        literal(name): envelope(shape, scopes, inside, depth + 1)
        if name == shape.path[depth]
        else explain([case.part(name) for case in cases], name)
        for name in usual_keys([case.value for case in cases if isinstance(case.value, dict)])
    }


def around_each(shape: Shape) -> Json:
    cases = [
        Case(use, use.scope | {"record": item[shape.node or ""]}, item)
        for use in shape.uses
        for item in shape.items(use)
    ]
    return {
        literal(name): RECORD
        if name == shape.node
        else explain([case.part(name) for case in cases], name)
        for name in usual_keys([case.value for case in cases])
    }


def reply_of_write(cases: list[Case], draft: Draft, name: str) -> Json:
    """With `$record` wherever the reply holds the record itself."""
    if not mostly(isinstance(case.value, dict) for case in cases):
        return explain(cases, name)
    cases = [case for case in cases if isinstance(case.value, dict)]
    if mostly(_is_the_record(case, draft) for case in cases):
        return RECORD
    if not draft.fields or not any(isinstance(value, dict) for value in cases[0].value.values()):
        return explain(cases, name)
    return {
        literal(part): reply_of_write(
            [replace(c, value=c.value[part]) for c in cases if part in c.value], draft, part
        )
        for part in usual_keys([case.value for case in cases])
    }


def _is_the_record(case: Case, draft: Draft) -> bool:
    record = case.scope["record"]
    return (
        bool(draft.fields)
        and {*draft.fields} <= case.value.keys() <= {*draft.fields, *record}
        and not any(
            isinstance(v, str) and is_acknowledgement(v) and not same(v, record.get(n))
            for n, v in case.value.items()
        )
        and not any(
            value is True and name not in draft.fields for name, value in case.value.items()
        )
    )
