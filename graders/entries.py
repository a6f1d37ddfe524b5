"""One entry under `live` or a task's `graders`, as it is written."""

import hashlib
import inspect
from collections import Counter
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from pydantic import Field, ValidationError, create_model

from afterrun.graders.custom import Check
from afterrun.model.grading import Layer
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json, as_text
from afterrun.project.yaml_files import Section, explain

SectionT = TypeVar("SectionT", bound=Section)
_OWN_COLUMNS = ("service", "model", "harness")


class Options(Section):
    """What any entry may have beside its grader."""

    name: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    layer: Layer | None = None
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)
    gates: bool = True
    sample: float = Field(default=1, ge=0, le=1)
    only: dict[str, Json] = {}

    def selects(self, transcript: Transcript) -> bool:
        """The same transcripts each time, and for every grader with the same share."""
        if self.sample == 1 and not self.only:
            return True
        draw = int.from_bytes(hashlib.sha256(transcript.id.encode()).digest()[:6]) / 2**48
        return draw < self.sample and self.is_for(transcript)

    def is_for(self, transcript: Transcript) -> bool:
        def values(key: str) -> list[Json]:
            if key == "tool":
                return [call.name for call in transcript.tool_calls]
            return [
                getattr(transcript, key) if key in _OWN_COLUMNS else transcript.attributes.get(key)
            ]

        return all(
            {*map(as_text, wanted if isinstance(wanted, list) else [wanted])}
            & {*map(as_text, values(key))}
            for key, wanted in self.only.items()
        )


@dataclass(frozen=True)
class Entry:
    kind: str
    settings: dict[str, Json]
    options: Options

    def default_names(self) -> list[str]:
        """From the shortest to the most specific."""
        values = [
            ".".join(map(str, value)) if isinstance(value, list) else str(value)
            for name, value in self.settings.items()
            if value is not None and name not in ("exact", "synonyms")
        ]
        return [":".join([self.kind, *values[:count]]) for count in range(len(values) + 1)]


def split_entry(written: Json) -> tuple[str, Json, Options]:
    """Its kind, its settings as given, and its options. Raises ValueError."""
    fields = dict(written) if isinstance(written, dict) else {as_text(written): None}
    options = {name: fields.pop(name) for name in Options.model_fields if name in fields}
    if len(fields) != 1:
        raise ValueError(
            f"an entry holds one grader, and this has {', '.join(fields) or 'none'}. "
            "Start each grader with a dash, and indent its settings under it. Beside it may "
            f"stand: {', '.join(Options.model_fields)}."
        )
    [(kind, given)] = fields.items()
    return (
        kind,
        given,
        validated(kind, Options, {k: v for k, v in options.items() if v is not None}),
    )


def settings_for(kind: str, check: Check, given: Json, typed: bool) -> dict[str, Json]:
    """A grader's settings are its function's parameters after the episode."""
    parameters = _parameters(check)
    is_bare_schema = typed and kind == "json_schema" and isinstance(given, dict)
    if not isinstance(given, dict) or (is_bare_schema and "schema" not in given):
        required = any(p.default is p.empty for p in parameters)
        bare = given is None or (given is True and not required)  # as in `unchanged: true`
        if not bare and not parameters:
            raise ValueError(f"{kind} takes no settings. Write only its name.")
        given = {} if bare else {parameters[0].name: given}
    section = validated(kind, settings_model(kind, check, typed), given)
    return {name.removesuffix("_"): value for name, value in section}


def settings_model(kind: str, check: Check, typed: bool = True) -> type[Section]:
    hints = get_type_hints(check, include_extras=True) if typed else {}
    # By alias, since a setting may be called like one of pydantic's own attributes.
    fields: dict[str, Any] = {
        f"{p.name}_": (
            hints.get(p.name, Any),
            Field(... if p.default is p.empty else p.default, alias=p.name),
        )
        for p in _parameters(check)
    }
    return create_model(kind, __base__=Section, **fields)


def _parameters(check: Check) -> list[inspect.Parameter]:
    rest = list(inspect.signature(check).parameters.values())[1:]
    return [p for p in rest if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def validated(kind: str, section: type[SectionT], given: Json) -> SectionT:
    try:
        return section.model_validate(given)
    except ValidationError as error:
        location, problem = explain(error, section)
        raise ValueError(f"{'.'.join([kind, *map(str, location[:1])])}: {problem}") from None


def names_of(entries: list[Entry]) -> list[str]:
    """An entry's default name is its kind, plus as many of its settings as tell it apart."""
    options = [[e.options.name] if e.options.name else e.default_names() for e in entries]
    uses = Counter(name for names in options for name in names)
    return [next((name for name in names if uses[name] == 1), names[-1]) for names in options]
