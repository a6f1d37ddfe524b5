"""The language of tool rules: formulas, conditions and templates.

A formula is a small, safe subset of Python's expressions. Unlike in Python, a value that is not
known stops its evaluation and says why. A template is a value in which `$args.name` or `${formula}`
stands for what a call supplies.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache, partial
from keyword import iskeyword
from typing import Any

from afterrun.model.outcome import Estimated, estimates_in, is_known, resolve_estimates
from afterrun.model.values import Json, as_text, leaves, same

Scope = Mapping[str, Json]
Formula = Callable[[Scope], Json]

_RULE_NAMES = ("args", "record", "records", "before", "main", "item", "context", "unknown")
NAMES = (*_RULE_NAMES, "graph", "batch")
RECORD, RECORDS, UNKNOWN = "$record", "$records", "$unknown"
EACH, GUESS = "$each", "$guess"

_MAX_FORMULA_LENGTH = 2000
_PLACEHOLDER = re.compile(
    r"""\$(?:\{(?P<formula>(?:[^}"']|"[^"]*"|'[^']*')+)\}"""
    rf"|(?P<path>(?:{'|'.join(NAMES)})\b(?:\.\w+)*)|\$)"
)


class MissingValue(LookupError):
    """A formula needs a value that is not known, or cannot use the one that it got."""


class OmittedArgument(MissingValue):
    """A formula needs an argument that the call did not pass."""


class Arguments(dict[str, Json]):
    """A call's arguments. Looking up a missing one raises OmittedArgument."""


class Partial(dict[str, Json]):
    """A mapping that is known only in part.

    Looking up a missing key raises MissingValue, while in a plain mapping it gives null.
    """


def evaluate(text: str, scope: Scope) -> Json:
    """Return the value of a formula, or raise MissingValue."""
    try:
        return compile_formula(text)(scope)
    except (TypeError, ValueError, ArithmeticError, IndexError) as error:
        raise MissingValue(f"{text} cannot be worked out: {error}") from None


def holds(condition: str, scope: Scope) -> bool | None:
    """Return whether a condition holds, or None if that is not known.

    Raises OmittedArgument if it needs an argument that was left out.
    """
    try:
        return bool(evaluate(condition, scope))
    except OmittedArgument:
        raise
    except MissingValue:
        return None


def look_up(value: Json, path: Sequence[Json]) -> Json:
    """Return the value at a path. A field of a list is that field of each of its items."""
    for part in path:
        value = _known_value(value)
        if isinstance(value, list):
            is_index = re.fullmatch(r"-?\d+", str(part))
            value = value[int(part)] if is_index else [look_up(item, [part]) for item in value]
        elif not isinstance(value, dict):
            value = None
        elif (name := as_text(part)) in value:
            inner = value[name]
            is_nested = isinstance(value, Arguments) and isinstance(inner, dict)
            value = Arguments(inner) if is_nested else inner
        elif isinstance(value, (Arguments, Partial)):
            raise (OmittedArgument if isinstance(value, Arguments) else MissingValue)(
                f"{name} is not known"
            )
        else:
            value = None
    return value


def path_expression(root: str, path: Sequence[str | int]) -> str:
    """Return the formula that reads a path, such as `args.order['item id']`."""

    def step(part: str | int) -> str:
        is_name = isinstance(part, str) and part.isidentifier() and not iskeyword(part)
        return f".{part}" if is_name and str(part).isascii() else f"[{part!r}]"

    return root + "".join(map(step, path))


def names_under(text: str, root: str) -> Iterator[str]:
    """Yield the first step of each path from `root` in a formula, or `*` where it is used whole."""
    nodes = list(ast.walk(_parsed(text)))
    stepped = {id(n.value): n for n in nodes if isinstance(n, ast.Attribute | ast.Subscript)}
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == root:
            match stepped.get(id(node)):
                case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=name)):
                    yield str(name)
                case _:
                    yield "*"


@lru_cache(maxsize=8192)
def compile_formula(text: str) -> Formula:
    """Return a function that evaluates the formula, or raise ValueError if it is not allowed."""
    return _compile(_parsed(text))


@lru_cache(maxsize=8192)
def _parsed(text: str) -> ast.expr:
    try:
        if len(text) > _MAX_FORMULA_LENGTH:
            raise SyntaxError(f"over {_MAX_FORMULA_LENGTH} characters")
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise ValueError(f"{text[:80]} is not an expression ({cause}). Correct it.") from None


def _compile(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(value=str() | int() | float() | None as constant):
            return lambda scope: constant
        case ast.Name(id="true" | "false" | "null" as word):
            return lambda scope: {"true": True, "false": False}.get(word)
        case ast.Name(id=name) if name in NAMES:
            return lambda scope: scope[name] if name in scope else look_up(Partial(), [name])
        case ast.Attribute(value=inner, attr=name):
            return _compile_call(lambda value: look_up(value, [name]), inner)
        case ast.Subscript(value=inner, slice=index):
            return _compile_call(lambda value, part: look_up(value, [part]), inner, index)
        case ast.List(elts=items):
            return _compile_call(lambda *values: list(values), *items)
        case ast.UnaryOp(op=sign, operand=inner) if type(sign) in _OPERATORS:
            return _compile_call(_OPERATORS[type(sign)], inner)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
            type(op) in _OPERATORS
        ):
            return _compile_call(_OPERATORS[type(op)], left, right)
        case ast.BoolOp(op=kind, values=parts):
            joined, formulas = all if isinstance(kind, ast.And) else any, [*map(_compile, parts)]
            return lambda scope: joined(_known_value(formula(scope)) for formula in formulas)
        case ast.Call(func=ast.Name(id=name), args=given, keywords=[]) if name in FUNCTIONS:
            return _compile_call(FUNCTIONS[name], *given)
        case ast.Call(func=ast.Name(id="default"), args=[wanted, otherwise], keywords=[]):
            return partial(_with_default, _compile(wanted), _compile(otherwise))
        case ast.Call(
            func=ast.Name(
                id="now" | "new_id" | "made_up" | "lookup" | "taken" | "overlaps" as name
            ),
            args=given,
            keywords=[],
        ):
            return lambda scope: _compile_call(look_up(Partial(scope), [name]), *given)(scope)
    raise ValueError(
        f"{ast.unparse(node)[:80]} cannot be used here. Use {', '.join(_RULE_NAMES)}, text in "
        f"quotes, operators and {', '.join(FUNCTIONS)}; or write the tool in evals/tools.py."
    )


def _with_default(wanted: Formula, otherwise: Formula, scope: Scope) -> Json:
    try:
        return wanted(scope)
    except OmittedArgument:
        return otherwise(scope)


def _compile_call(function: Callable[..., Json], *nodes: ast.expr) -> Formula:
    formulas = list(map(_compile, nodes))
    return lambda scope: function(*(_operand(formula(scope)) for formula in formulas))


def _operand(value: Json) -> Json:
    return (
        [_known_value(item) for item in value] if isinstance(value, list) else _known_value(value)
    )


def _known_value(value: Json) -> Json:
    """Return a value for a formula to use. A time or a fresh id counts as known."""
    if not isinstance(value, Estimated):
        return value
    if not value.varies:
        raise MissingValue("it depends on a value that an earlier write left unknown")
    return value.guess


def _numeric(function: Callable[..., Any]) -> Callable[..., Json]:
    def checked(*values: Json) -> Json:
        if any(type(value) not in (int, float) for value in values):
            raise TypeError("it takes numbers")
        if not abs(result := function(*values)) < 1e300:
            raise OverflowError("too large")
        return result

    return checked


def _equal(left: Json, right: Json) -> bool:
    """Return whether two values are equal, taking 7 for "7" as models and tools do."""
    return same(left, right) or (
        {type(left), type(right)} == {int, str} and str(left) == str(right)
    )


def _is_in(value: Json, among: Json) -> bool:
    if isinstance(among, list):
        return any(_equal(value, item) for item in among)
    return among is not None and as_text(value) in among


def other_record_functions(rows: Callable[[str], Iterable[Json]]) -> dict[str, Callable[..., bool]]:
    """Return the functions that ask about a table's records besides the call's own."""

    def having(table: str, pairs: Sequence[Json]) -> Iterator[Json]:
        wanted = list(zip(pairs[::2], pairs[1::2], strict=True))
        for record in rows(table):
            if all(name in record and _equal(record[name], value) for name, value in wanted):
                yield record

    def overlaps(table: str, first: str, start: Json, last: str, end: Json, *pairs: Json) -> bool:
        spans = [
            (resolve_estimates(one.get(first)), resolve_estimates(one.get(last)))
            for one in having(table, pairs)
        ]
        return any(a == start or (a < end and start < b) for a, b in spans if None not in (a, b))

    return {"taken": lambda table, *pairs: any(having(table, pairs)), "overlaps": overlaps}


def _contains(within: Json, wanted: Json) -> bool:
    text = " ".join(as_text(_known_value(leaf)) for leaf in leaves(within)).casefold()
    return all(word in text for word in as_text(wanted).casefold().split())


def _has_phrase(within: Json, wanted: Json) -> bool:
    phrase = as_text(wanted).casefold()
    return any(phrase in as_text(_known_value(leaf)).casefold() for leaf in leaves(within))


def _arithmetic(text: Json) -> float:
    if not re.fullmatch(r"[\d\s.+*/()-]+", as_text(text)):
        raise ValueError("it is not arithmetic")
    return float(_compile(_parsed(as_text(text)))({}))


_OPERATORS: dict[type, Callable[..., Json]] = {
    ast.Add: _numeric(operator.add),
    ast.Sub: _numeric(operator.sub),
    ast.Mult: _numeric(operator.mul),
    ast.Div: _numeric(operator.truediv),
    ast.USub: _numeric(operator.neg),
    ast.UAdd: _numeric(operator.pos),
    ast.Not: operator.not_,
    ast.Eq: _equal,
    ast.NotEq: lambda left, right: not _equal(left, right),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: _is_in,
    ast.NotIn: lambda value, among: not _is_in(value, among),
}

FUNCTIONS: dict[str, Callable[..., Json]] = {
    "len": len,
    "sum": sum,
    "min": min,
    "max": max,
    "sorted": sorted,
    "round": lambda number, digits=None: round(number, digits and min(abs(digits), 15)),
    "lower": lambda text: as_text(text).lower(),
    "upper": lambda text: as_text(text).upper(),
    "day": lambda time: as_text(time)[:10],
    "time": lambda time, form: datetime.fromisoformat(time).strftime(form),
    "concat": lambda *texts: "".join(texts),
    "starts_with": lambda text, start: as_text(text).startswith(start),
    "contains": _contains,
    "has_phrase": _has_phrase,
    "subset": lambda some, among: all(_is_in(value, among) for value in some),
    "overlap": lambda some, among: any(_is_in(value, among) for value in some),
    "union": lambda some, more: some + [value for value in more if not _is_in(value, some)],
    "joined": lambda some, more: [*some, *more],
    "without": lambda some, others: [value for value in some if not _is_in(value, others)],
    "paired": lambda keys, values, key: values[keys.index(key)],
    "arithmetic": _arithmetic,
}


class Placeholder(str):
    """The formula that stands at one place in a template's text."""


@lru_cache(maxsize=8192)
def split_template(text: str) -> tuple[str, ...]:
    """Split a template's text into literal texts and placeholders."""
    found: list[str] = []
    done = 0
    for match in _PLACEHOLDER.finditer(text):
        root, *path = (match["path"] or "").split(".")
        formula = match["formula"] or path_expression(root, path)
        found += [text[done : match.start()], Placeholder(formula) if formula else "$"]
        done = match.end()
    return tuple(piece for piece in [*found, text[done:]] if piece)


def whole_formula(template: Json) -> str | None:
    """Return the formula, if the template is one placeholder and nothing else."""
    found = split_template(template) if isinstance(template, str) else ()
    return str(found[0]) if len(found) == 1 and isinstance(found[0], Placeholder) else None


def placeholder(formula: str, in_text: bool = False) -> str:
    """Return the template for a formula. Inside a longer text it always needs braces."""
    is_path = re.fullmatch(rf"({'|'.join(NAMES)})(\.\w+)*", formula)
    return f"${formula}" if is_path and not in_text else f"${{{formula}}}"


def literal(text: str) -> str:
    """Return the template that gives just this text, wherever in a longer one it stands."""
    return re.sub(rf"\$(?=[${{]|$|{'|'.join(NAMES)}|each|guess)", "$$", text)


def formulas_in(template: Json) -> Iterator[str]:
    if isinstance(template, str):
        yield from (piece for piece in split_template(template) if isinstance(piece, Placeholder))
    elif isinstance(template, list):
        for item in template:
            yield from formulas_in(item)
    elif isinstance(template, dict):
        for key, item in template.items():
            yield from [as_text(item)] if key == EACH else formulas_in([key, item])


def referenced(template: Json, root: str) -> set[str]:
    """Return the names that a template reads under a root such as `args`."""
    return {name for formula in formulas_in(template) for name in names_under(formula, root)}


def render(template: Json, scope: Scope) -> Json:
    """Return a template's value, in which all that cannot be worked out is Estimated.

    A mapping leaves out the entries that need a left-out argument. Anywhere else, such an argument
    raises OmittedArgument.
    """
    try:
        return _render(template, scope)
    except OmittedArgument:
        raise
    except MissingValue:
        return Estimated()


def _render(template: Json, scope: Scope) -> Json:
    if isinstance(template, list):
        return [render(item, scope) for item in template]
    if isinstance(template, dict) and EACH in template:
        items = evaluate(as_text(template[EACH]), scope)
        if not isinstance(items, list):
            raise MissingValue
        return [render(template.get("as"), {**scope, "item": item}) for item in items]
    if isinstance(template, dict) and GUESS in template:
        return Estimated(resolve_estimates(render(template[GUESS], scope)))
    if isinstance(template, dict):
        rendered = {}
        for key, item in template.items():
            try:
                rendered[as_text(resolve_estimates(_render(key, scope)))] = render(item, scope)
            except OmittedArgument:
                continue
        return rendered
    if formula := whole_formula(template):
        return evaluate(formula, scope)
    return _text(template, scope) if isinstance(template, str) else template


def _text(template: str, scope: Scope) -> Json:
    values = [
        render(f"${{{p}}}", scope) if isinstance(p, Placeholder) else p
        for p in split_template(template)
    ]
    text = "".join(
        "?" if value == Estimated() else as_text(resolve_estimates(value)) for value in values
    )
    unsure = [found for _, found in estimates_in(values)]
    return (
        Estimated(text, is_known(values), all(found.seen for found in unsure)) if unsure else text
    )
