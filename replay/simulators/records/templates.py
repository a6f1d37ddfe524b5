"""Values in a tool rule, with `$args.name` or `${formula}` standing for what a call supplies."""

import re
from collections.abc import Iterator
from functools import lru_cache

from afterrun.model.outcome import Estimated, estimates_in, is_known, resolve_estimates
from afterrun.model.values import Json, as_text
from afterrun.replay.simulators.records.expressions import (
    NAMES,
    LeftOut,
    NotThere,
    Scope,
    evaluate,
    names_under,
    spelled,
)

RECORD, RECORDS, UNKNOWN = "$record", "$records", "$unknown"
EACH, GUESS = "$each", "$guess"

_PLACEHOLDER = re.compile(
    r"""\$(?:\{(?P<formula>(?:[^}"']|"[^"]*"|'[^']*')+)\}"""
    rf"|(?P<path>(?:{'|'.join(NAMES)})\b(?:\.\w+)*)|\$)"
)


class Hole(str):
    """The formula that stands at one place in a template's text."""


@lru_cache(maxsize=8192)
def pieces(text: str) -> tuple[str, ...]:
    found: list[str] = []
    done = 0
    for match in _PLACEHOLDER.finditer(text):
        root, *path = (match["path"] or "").split(".")
        formula = match["formula"] or spelled(root, path)
        found += [text[done : match.start()], Hole(formula) if formula else "$"]
        done = match.end()
    return tuple(piece for piece in [*found, text[done:]] if piece)


def whole_formula(template: Json) -> str | None:
    """The formula, if the template is that and nothing else."""
    found = pieces(template) if isinstance(template, str) else ()
    return str(found[0]) if len(found) == 1 and isinstance(found[0], Hole) else None


def placeholder(formula: str, in_text: bool = False) -> str:
    is_path = re.fullmatch(rf"({'|'.join(NAMES)})(\.\w+)*", formula)
    return f"${formula}" if is_path and not in_text else f"${{{formula}}}"


def literal(text: str) -> str:
    """The template that gives just this text, wherever in a longer one it stands."""
    return re.sub(rf"\$(?=[${{]|$|{'|'.join(NAMES)}|each|guess)", "$$", text)


def formulas_in(template: Json) -> Iterator[str]:
    if isinstance(template, str):
        yield from (piece for piece in pieces(template) if isinstance(piece, Hole))
    elif isinstance(template, list):
        for item in template:
            yield from formulas_in(item)
    elif isinstance(template, dict):
        for key, item in template.items():
            yield from [as_text(item)] if key == EACH else formulas_in([key, item])


def referenced(template: Json, root: str) -> set[str]:
    """The names that a template takes from `args`, say."""
    return {name for formula in formulas_in(template) for name in names_under(formula, root)}


def render(template: Json, scope: Scope) -> Json:
    """What cannot be worked out is Unsure. In a mapping, what needs a left-out argument is left
    out too; anywhere else that raises LeftOut."""
    try:
        return _render(template, scope)
    except LeftOut:
        raise
    except NotThere:
        return Estimated()


def _render(template: Json, scope: Scope) -> Json:
    if isinstance(template, list):
        return [render(item, scope) for item in template]
    if isinstance(template, dict) and EACH in template:
        items = evaluate(as_text(template[EACH]), scope)
        if not isinstance(items, list):
            raise NotThere
        return [render(template.get("as"), {**scope, "item": item}) for item in items]
    if isinstance(template, dict) and GUESS in template:
        return Estimated(resolve_estimates(render(template[GUESS], scope)))
    if isinstance(template, dict):
        rendered = {}
        for key, item in template.items():
            try:
                rendered[as_text(resolve_estimates(_render(key, scope)))] = render(item, scope)
            except LeftOut:
                continue
        return rendered
    if formula := whole_formula(template):
        return evaluate(formula, scope)
    return _text(template, scope) if isinstance(template, str) else template


def _text(template: str, scope: Scope) -> Json:
    values = [render(f"${{{p}}}", scope) if isinstance(p, Hole) else p for p in pieces(template)]
    text = "".join(
        "?" if value == Estimated() else as_text(resolve_estimates(value)) for value in values
    )
    unsure = [found for _, found in estimates_in(values)]
    return (
        Estimated(text, is_known(values), all(found.seen for found in unsure)) if unsure else text
    )
