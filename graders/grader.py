"""What a grader is: how its function is declared, configured by an entry, and called.

An entry is one item under `live` in afterrun.yaml, or under `graders` in a task file.
"""

import hashlib
import inspect
import shlex
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, create_model

from afterrun.errors import Unknown, describe
from afterrun.graders import redacted
from afterrun.model.grading import Episode, Grade, Layer
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json, as_text, encodable, split_path
from afterrun.project.yaml_files import Section, explain

Check = Callable[..., bool | Grade]
"""A grader's function. It takes an episode, and then its settings by name."""
_CheckT = TypeVar("_CheckT", bound=Check)

_USER_MARK = "__afterrun_grader__"
_BUILT_IN_MARK = "__afterrun_built_in__"

_SectionT = TypeVar("_SectionT", bound=Section)
_TRANSCRIPT_FIELDS = ("service", "model", "harness")

_LONGEST_REASON = 10_000


def grader(function: _CheckT) -> _CheckT:
    """Mark a function in evals/graders.py as a grader, to be listed by its name."""
    setattr(function, _USER_MARK, True)
    return function


def is_grader(value: object) -> bool:
    """Return whether a value was marked with `@afterrun.grader`."""
    return getattr(value, _USER_MARK, False) is True


@dataclass(frozen=True)
class BuiltInTraits:
    """What `@built_in` declares about a grader."""

    layer: Layer
    revision: str
    reads_state: bool
    may_stall: bool
    reads_marks: bool


def built_in(
    layer: Layer,
    *,
    revision: str,
    reads_state: bool = False,
    may_stall: bool = False,
    reads_marks: bool = False,
) -> Callable[[_CheckT], _CheckT]:
    """Declare a function as a built-in grader, which users list by the function's name.

    Its parameters after the episode are its settings, and are validated by their annotations.

    - `layer` is the part of an agent that it tests: outcome, reasoning, action or cost.
    - `revision` starts at "1". Raise it when the same episode and settings can get another verdict,
      and only then, since that restarts users' trends.
    - `reads_state` says that it reads `episode.outcome`, so the tool rules count in its version.
    - `may_stall` says that it runs the user's regular expressions on untrusted text, so it is run
      in a worker process, under the time limit.
    - `reads_marks` says that it allows for redacted values itself, so it gets no guesses at them.
    """
    traits = BuiltInTraits(layer, revision, reads_state, may_stall, reads_marks)

    def declare(function: _CheckT) -> _CheckT:
        setattr(function, _BUILT_IN_MARK, traits)
        return function

    return declare


def traits_of(value: object) -> BuiltInTraits | None:
    """Return what `@built_in` declared about a function, or None for any other value."""
    return getattr(value, _BUILT_IN_MARK, None)


def _path_parts(path: Json) -> list[str]:
    parts = split_path(path) if isinstance(path, str | list) else []
    # An empty inner part is allowed, since a key may start with a dot, as in files..env.
    if not parts or not parts[0] or not parts[-1]:
        raise ValueError("write it as TABLE.KEY.FIELD, or as a list of those parts.")
    return parts


def _without_wildcard(parts: list[str]) -> list[str]:
    if "*" in parts:
        raise ValueError(
            "`*` works only in `only_changed`. Name the key, or end the path before it."
        )
    return parts


def _is_unknown(grade: Grade) -> bool:
    return grade.verdict == "unknown"


def as_list(value: Json) -> Json:
    return value if isinstance(value, list) else [value]


def _number_as_text(value: Json) -> Json:
    return as_text(value) if type(value) in (int, float) else value


def _command_words(command: Json) -> Json:
    if isinstance(command, str):
        if any(mark in command for mark in "|&;<>$`*"):
            raise ValueError('no shell reads it. Write it like [sh, -c, "make && make test"].')
        return shlex.split(command)
    is_list = isinstance(command, list)
    return (
        [as_text(w) if isinstance(w, int | float) else w for w in command] if is_list else command
    )


# The types of built-in graders' settings.
_Parts = Annotated[list[str], BeforeValidator(_path_parts)]
Path = Annotated[_Parts, AfterValidator(_without_wildcard)]
"""One place in the state, as TABLE.KEY.FIELD or a list of those parts."""
Paths = Annotated[list[_Parts], BeforeValidator(as_list)]
"""One path or several, in which `*` stands for any key."""
Text = Annotated[str, Field(min_length=1), BeforeValidator(_number_as_text)]
Texts = Annotated[list[Text], Field(min_length=1), BeforeValidator(as_list)]
"""One text or a list of them, always passed on as a list."""
Count = Annotated[int, Field(ge=0, strict=True)]
Command = Annotated[list[str], Field(min_length=1), BeforeValidator(_command_words)]
"""A program and its arguments, as a list or as one line."""
Seconds = Annotated[float, Field(gt=0, le=3600, strict=True)]
Amount = Annotated[float, Field(ge=0, strict=True)]


class Options(Section):
    """The keys that any entry may have beside its grader, such as `name` and `weight`."""

    name: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    layer: Layer | None = None
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)
    gates: bool = True
    sample: float = Field(default=1, ge=0, le=1)
    only: dict[str, Json] = {}

    def selects(self, transcript: Transcript) -> bool:
        """Return whether to grade this transcript, given `sample` and `only`.

        The draw is a hash of the transcript's id, so it is repeatable, and graders with the same
        `sample` see the same transcripts.
        """
        if self.sample == 1 and not self.only:
            return True
        draw = int.from_bytes(hashlib.sha256(transcript.id.encode()).digest()[:6]) / 2**48
        return draw < self.sample and self.is_for(transcript)

    def is_for(self, transcript: Transcript) -> bool:
        """Return whether the transcript meets every condition under `only`."""

        def values(key: str) -> list[Json]:
            if key == "tool":
                return [call.name for call in transcript.tool_calls]
            return [
                getattr(transcript, key)
                if key in _TRANSCRIPT_FIELDS
                else transcript.attributes.get(key)
            ]

        return all(
            {*map(as_text, wanted if isinstance(wanted, list) else [wanted])}
            & {*map(as_text, values(key))}
            for key, wanted in self.only.items()
        )


@dataclass(frozen=True)
class Grader:
    """A grader's function with its name, version and settings.

    Calling it is the one way to grade an episode, live or in a trial. If the function raises, hangs
    or ends its process, the verdict is `unknown` or `error`, so that a broken grader never counts
    as the agent's failure.
    """

    name: str
    version: str
    check: Check
    settings: dict[str, Json]
    options: Options
    own_root: str = ""
    """The project's folder if `check` is the user's code, and otherwise empty."""
    runner: "Callable[[Grader, Episode], Grade] | None" = None
    """Runs the grader in a worker, under the time limit. It is set if the grader may run for ever,
    as the user's code or regular expressions can."""
    reads_outcome: bool = False
    judge: Check | None = field(default=None, compare=False)
    """The judge that decides what `check` leaves open."""
    is_open: Callable[[Grade], bool] = field(default=_is_unknown, compare=False)

    def __call__(self, episode: Episode) -> Grade:
        grade = self.runner(self, episode) if self.runner else self.run(episode)
        if self.judge and self.is_open(grade):
            return replace(self, check=self.judge, settings={}).run(episode)
        return grade

    def run(self, episode: Episode) -> Grade:
        """Grade the episode in this process, with no time limit."""
        # With redacted values, a code grader runs once for each guess at them. A judge runs only
        # once: its prompt explains the marks, and each call costs money.
        traits = traits_of(self.check)
        reads_marks = traits and traits.reads_marks
        if reads_marks or not inspect.isfunction(self.check) or not redacted.marks_in(episode):
            return self.signed(self._grade(episode, self.settings))
        code = self.check if self.own_root else None
        return self.signed(redacted.grade_with_guesses(episode, self._grade, self.settings, code))

    def _grade(self, episode: Episode, settings: dict[str, Json]) -> Grade:
        try:
            # The user's code gets a copy, since it may alter the episode.
            return self._as_grade(
                self.check(deepcopy(episode) if self.own_root else episode, **settings)
            )
        except Unknown as missing:
            return Grade("unknown", str(missing))
        except (Exception, SystemExit) as error:
            return Grade("error", f"the grader raised {describe(error, self.own_root)}")

    def signed(self, grade: Grade) -> Grade:
        """Return the grade with this grader's name, version and options, in a form fit to store."""
        step = grade.step if type(grade.step) is int and 0 <= grade.step < 1e9 else None
        reason = encodable(str(grade.reason)[:_LONGEST_REASON])
        return Grade(
            grade.verdict,
            reason,
            step=step,
            grader=self.name,
            version=self.version,
            layer=self.options.layer,
            weight=self.options.weight,
            gates=self.options.gates,
        )

    def _as_grade(self, returned: object) -> Grade:
        """Convert the function's result.

        A bool takes its reason from the docstring's first line.
        """
        if isinstance(returned, Grade):
            return returned
        if not isinstance(returned, bool):
            kind = "None" if returned is None else type(returned).__name__
            return Grade("error", f"the grader returned {kind}, not True, False or a Grade")
        assertion = (inspect.getdoc(self.check) or "").partition("\n")[0]
        if not assertion:
            return Grade("pass" if returned else "fail", f"the grader returned {returned}")
        return (
            Grade("pass", assertion) if returned else Grade("fail", f"does not hold: {assertion}")
        )


@dataclass(frozen=True)
class Entry:
    """One entry after validation: the kind of grader, its settings and its options."""

    kind: str
    settings: dict[str, Json]
    options: Options

    def default_names(self) -> list[str]:
        """Return the names that it could have, from the shortest to the most specific."""
        values = [
            ".".join(map(str, value)) if isinstance(value, list) else str(value)
            for name, value in self.settings.items()
            if value is not None and name not in ("exact", "synonyms")
        ]
        return [":".join([self.kind, *values[:count]]) for count in range(len(values) + 1)]


def split_entry(written: Json) -> tuple[str, Json, Options]:
    """Split an entry into its kind, its unchecked settings and its options.

    Raise ValueError if it does not hold exactly one grader, or if an option is wrong.
    """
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
    """Validate an entry's settings against the function's parameters, and fill in defaults.

    A bare value is taken as the first setting. Annotations are enforced only if `typed`, as for
    built-in graders. Raise ValueError for a mistake.
    """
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
    """Return a pydantic model with a field for each parameter of the function after the episode."""
    hints = get_type_hints(check, include_extras=True) if typed else {}
    # Fields go by alias, since a setting may have the name of one of pydantic's own attributes.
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


def validated(kind: str, section: type[_SectionT], given: Json) -> _SectionT:
    """Validate `given`, or raise a ValueError in plain words that starts with `kind`."""
    try:
        return section.model_validate(given)
    except ValidationError as error:
        location, problem = explain(error, section)
        raise ValueError(f"{'.'.join([kind, *map(str, location[:1])])}: {problem}") from None


def names_of(entries: list[Entry]) -> list[str]:
    """Return each entry's name.

    The default is its kind, plus as many of its settings as tell it from the other entries.
    """
    options = [[e.options.name] if e.options.name else e.default_names() for e in entries]
    uses = Counter(name for names in options for name in names)
    return [next((name for name in names if uses[name] == 1), names[-1]) for names in options]
