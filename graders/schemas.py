"""JSON Schema checks. A tool's schema comes from a trace, so it may neither fetch nor stall."""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import count
from typing import Any

from pydantic_core import SchemaError, SchemaValidator, core_schema

from afterrun.errors import Unknown
from afterrun.model.transcript import ToolCall, holds_mark
from afterrun.model.values import Json, dump_json, parse_json

_MOST_REFERENCES = 20_000


def checked_schema(schema: dict[str, Json]) -> dict[str, Json]:
    """Raises ValueError."""
    import jsonschema

    try:
        _draft_of(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ValueError(f"not a JSON schema: {error.message}. Correct it.") from None
    return schema


def problem_with(value: Json, schema: dict[str, Json]) -> str | None:
    from referencing import Registry

    return _first_problem(_draft_of(schema)(schema, registry=Registry()), value)


def problem_with_arguments(call: ToolCall, schema: Json) -> str | None:
    """Raises Unknown."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    if call.arguments is None:
        raise Unknown(f"the trace does not hold the arguments of {call.name}")
    if not isinstance(schema, dict):
        raise Unknown(f"the trace does not hold the schema of {call.name}")
    if not isinstance(call.arguments, dict) and schema.get("type") == "object":
        return "its arguments are not a JSON object"
    if not (usable := _usable(dump_json(schema))):
        raise Unknown(f"the schema of {call.name} is not one that can be checked")
    draft, schema = usable
    validator = _bounded(draft)(schema, registry=Registry(), format_checker=_Budget())
    # Models send null for the optional arguments that they skip.
    passed = call.arguments
    if isinstance(passed, dict):
        passed = {
            k: v for k, v in passed.items() if v is not None or k in schema.get("required", ())
        }
    try:
        return _first_problem(validator, passed)
    except (Unresolvable, RecursionError):
        raise Unknown(f"the references in the schema of {call.name} cannot be followed") from None


def _first_problem(validator: Any, value: Json) -> str | None:
    from jsonschema.exceptions import best_match

    errors = list(validator.iter_errors(value))
    if (error := best_match(e for e in errors if not _is_about_a_mark(e))) is None:
        if errors:
            raise Unknown(f"{errors[0].json_path} was redacted, so its schema cannot be checked")
        return None
    place = ".".join(map(str, error.absolute_path))
    return f"{place}: " * bool(place) + str(error.message)[:300]


def _is_about_a_mark(error: Any) -> bool:
    """Redaction's mark has neither the type nor the shape of the value that it replaced."""
    if error.context:  # of `anyOf` and the like, where one branch may fit but for a mark
        branches = {inner.relative_schema_path[0] for inner in error.context}
        failed = {e.relative_schema_path[0] for e in error.context if not _is_about_a_mark(e)}
        return branches != failed
    is_about_content = isinstance(error.instance, str) or error.validator in ("enum", "const")
    return is_about_content and holds_mark(error.instance)


def _draft_of(schema: dict[str, Json]) -> Any:
    import jsonschema

    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)


@lru_cache(maxsize=1024)
def _usable(text: str) -> tuple[Any, dict[str, Json]] | None:
    """Google's tools write types in capitals, and OpenAPI's `nullable` for a null."""
    schema = _standard(parse_json(text))
    try:
        checked_schema(schema)
    except (ValueError, TypeError):
        return None
    if '"patternProperties"' in text:  # jsonschema matches these with a backtracking engine
        return None
    return _draft_of(schema), _without_drafts(schema)


def _standard(schema: Json) -> Json:
    if isinstance(schema, list):
        return list(map(_standard, schema))
    if not isinstance(schema, dict):
        return schema
    lowered = {key: _standard(value) for key, value in schema.items()}
    if isinstance(kind := schema.get("type"), str):
        lowered["type"] = kind.lower()
    return {"anyOf": [lowered, {"type": "null"}]} if schema.get("nullable") is True else lowered


def _without_drafts(schema: Json) -> Json:
    """At a `$schema`, jsonschema would go back to its own, unbounded validator."""
    if isinstance(schema, dict):
        return {key: _without_drafts(value) for key, value in schema.items() if key != "$schema"}
    return list(map(_without_drafts, schema)) if isinstance(schema, list) else schema


class _Budget:
    """Stands where the format checker does, which is the one object that a validator passes on."""

    def __init__(self) -> None:
        self.references = count()

    def check(self, instance: Json, form: str) -> None:
        pass


@cache
def _bounded(draft: Any) -> Any:
    import jsonschema

    def pattern(validator: Any, text: str, value: Json, schema: Json) -> Iterator[Exception]:
        matcher = _linear(text)
        if isinstance(value, str) and matcher and not matcher.isinstance_python(value):
            yield jsonschema.ValidationError(f"{value!r} does not match {text!r}")

    def counted(keyword: str) -> Any:
        def follow(validator: Any, *rest: Json) -> Any:
            if next(validator.format_checker.references) > _MOST_REFERENCES:
                raise RecursionError
            return draft.VALIDATORS[keyword](validator, *rest)

        return follow

    references = {k: counted(k) for k in draft.VALIDATORS if k.lower().endswith("ref")}
    extend: Any = jsonschema.validators.extend
    return extend(draft, references | {"pattern": pattern})


@lru_cache(maxsize=1024)
def _linear(pattern: str) -> SchemaValidator | None:
    """None for a pattern that needs backtracking, which is then not checked."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex"))
    except SchemaError:
        return None
