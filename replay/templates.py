"""Values in a tool rule that stand for a call's arguments or for its record."""

import re
from collections.abc import Iterator
from copy import deepcopy

from afterrun.model.values import Json, as_text, leaves, same

RECORD = "$record"

_REFERENCE = re.compile(
    r"\$(?:\{(?P<braced>(?:args|record)\.[^}]+)\}|(?P<bare>args\.\w+|record(?:\.\w+)?\b)|\$)"
)


class NotThere(LookupError):
    """A template refers to an argument that was not passed, or a field that was not seen."""


def reference(source: str, name: str, in_text: bool = False) -> str:
    plain = re.fullmatch(r"\w+", name) and not in_text
    return f"${source}.{name}" if plain else f"${{{source}.{name}}}"


def referenced(template: Json, source: str) -> Iterator[str]:
    """The names that a template takes from `args` or from `record`."""
    for text in leaves(template):
        for match in _REFERENCE.finditer(text) if isinstance(text, str) else ():
            origin, _, name = _target(match).partition(".")
            if origin == source and name:
                yield name


def whole_reference(template: Json) -> str | None:
    """`record.status` if the template is that reference and nothing else."""
    match = _REFERENCE.fullmatch(template) if isinstance(template, str) else None
    return _target(match) or None if match else None


def render(template: Json, arguments: dict[str, Json], record: dict[str, Json]) -> Json:
    def look_up(target: str) -> Json:
        source, _, name = target.partition(".")
        values = arguments if source == "args" else record
        if name and name not in values:
            raise NotThere(target)
        return deepcopy(values[name] if name else values)

    if isinstance(template, dict):
        return {key: render(item, arguments, record) for key, item in template.items()}
    if isinstance(template, list):
        return [render(item, arguments, record) for item in template]
    if not isinstance(template, str):
        return template
    if target := whole_reference(template):
        return look_up(target)
    return _REFERENCE.sub(lambda m: as_text(look_up(_target(m))) if _target(m) else "$", template)


def generalise(value: Json, arguments: dict[str, Json], field: str = "") -> Json:
    """The template that gives this value for these arguments. `field` is where the value stood."""
    # True, 0 and the like equal an argument by chance too often to count without the same name.
    telling = not isinstance(value, bool) and value not in (None, "", 0, 1, [], {})
    for name in sorted(arguments, key=lambda name: name != field):
        if same(arguments[name], value) and (telling or name == field):
            return reference("args", name)
    if isinstance(value, dict):
        return {key: generalise(item, arguments, key) for key, item in value.items()}
    if isinstance(value, list):
        return [generalise(item, arguments) for item in value]
    return _generalise_text(value, arguments) if isinstance(value, str) else value


def _generalise_text(text: str, arguments: dict[str, Json]) -> str:
    names = {
        as_text(value): name
        for name, value in arguments.items()
        if isinstance(value, str | int) and len(as_text(value)) > 1 and "}" not in name
    }
    spelled = [rf"(?<!\w){re.escape(value)}(?!\w)" for value in sorted(names, key=len)[::-1]]
    pattern = "|".join([*spelled, r"\$(?=[${]|args|record)"])
    return re.sub(
        pattern, lambda m: reference("args", names[m[0]], True) if m[0] in names else "$$", text
    )


def _target(match: re.Match[str]) -> str:
    return match["braced"] or match["bare"] or ""
