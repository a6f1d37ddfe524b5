"""Turns the calls of a record tool in another form into plain record calls, and answers back.

A plain call has named arguments and a JSON result, and rules are written for such calls. Each plain
call keeps the real one as its `origin`, which is what tasks, graders and messages show.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from afterrun.model.tool_status import status_of
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.project.yaml_files import Section
from afterrun.replay.simulators.credentials import masked
from afterrun.replay.simulators.protocol import Answer, Call

UNTRANSLATED = " (untranslated)"
UNTRANSLATED_READ = " (untranslated read)"
"""The endings of the names under which calls that could not be translated reach the rules."""


class Untranslatable(Exception):
    """A call or an answer does not fit a translation. The message says why, and what to do.

    The call's effect is then unknown, unless `only_reads` says that it cannot have written.
    """

    def __init__(self, reason: str, only_reads: bool = False) -> None:
        super().__init__(reason)
        self.only_reads = only_reads


class WithNulls(dict[str, Json]):
    """Plain arguments in which a null is a value to write, and not an argument left out."""


class Translation(Section):
    """One step between a tool's own form and plain calls. Its fields are its settings.

    The methods change nothing that they are given, and raise only Untranslatable.
    """

    def plain_calls(self, call: ToolCall) -> list[ToolCall]:
        """Return the calls that a call stands for, with their results if it is `answered`.

        Their names and arguments must not depend on the result. A name is the tool's own, or the
        tool's with a dot and an ending, as in `request.get_issue`.
        """
        raise NotImplementedError

    def real_answer(self, call: ToolCall, answers: list[Answer]) -> Answer:
        """Return the tool's own answer, from one for each plain call. None of those is a gap.

        `estimated` must hold paths into the new result. The source is set afterwards.
        """
        raise NotImplementedError

    def real_call(self, tool: str, plain: ToolCall) -> ToolCall:
        """Return a call of the tool that stands for one plain call, which has no result."""
        return plain

    def readers(self, tool: str) -> list[str]:
        """Return the names of the plain calls that change nothing, even if they have no rule."""
        return []


@dataclass(frozen=True)
class Translator:
    """A project's translations: one mapping by tool for each kind, the outermost kind first."""

    stages: list[Mapping[str, Translation]] = field(default_factory=list)

    def applies_to(self, call: ToolCall) -> bool:
        """Return whether a call has a translation, and is not the result of one."""
        return any(call.name in stage for stage in self.stages) and real_of(call) is call

    def plain_calls(self, call: ToolCall) -> list[ToolCall]:
        """Return the plain calls for any call. One that does not fit stays whole, but renamed."""
        if not self.applies_to(call):
            return [call]
        try:
            parts = self.split(call)
        except Untranslatable as problem:
            return [untranslated(call, problem)]
        made: list[ToolCall] = []
        for part in parts:
            plain = replace(Call.of(part, getattr(call, "step", 0)), origin=call, status=None)
            # The real call's status rests on more evidence, but is about all of its parts.
            if part.status not in (None, call.status):
                plain.status = part.status
            elif len(parts) == 1 or (call.status == "ok" and status_of(plain) == "unclear"):
                plain.status = call.status
            made.append(plain)
        return made

    def split(self, call: ToolCall) -> list[ToolCall]:
        """Return the plain calls for a real call, or raise Untranslatable."""
        if not isinstance(call.arguments, dict):
            raise Untranslatable("its arguments are not known")
        calls = [call]
        for stage in self.stages:
            calls = [
                part
                for one in calls
                for part in (stage[one.name].plain_calls(one) if one.name in stage else [one])
            ]
        return calls

    def join(self, call: ToolCall, answers: Iterator[Answer], start: int = 0) -> Answer:
        """Return a call's answer from those to its plain calls, or raise Untranslatable."""
        for at, stage in enumerate(self.stages[start:], start):
            if (step := stage.get(call.name)) is not None:
                parts = [self.join(one, answers, at + 1) for one in step.plain_calls(call)]
                return step.real_answer(call, parts)
        return next(answers)

    def real_call(self, plain: ToolCall) -> ToolCall:
        """Return a real call that stands for a plain one, or raise Untranslatable."""
        for stage in reversed(self.stages):
            if tool := next((tool for tool in stage if is_part_of(plain.name, tool)), None):
                plain = stage[tool].real_call(tool, plain)
        return plain


def untranslated(call: ToolCall, problem: Untranslatable) -> Call:
    """Return a call under a name that has no rule, so that only a recording can answer it."""
    name = call.name + (UNTRANSLATED_READ if problem.only_reads else UNTRANSLATED)
    whole = Call.of(call, getattr(call, "step", 0))
    return replace(
        whole, name=name, arguments=masked(call.arguments), origin=call, problem=str(problem)
    )


def real_of(call: ToolCall) -> ToolCall:
    """Return the call as the agent made it."""
    return call.origin if isinstance(call, Call) and call.origin else call


def is_part_of(name: str, tool: str) -> bool:
    """Return whether a translation of the tool may give plain calls of this name."""
    return name == tool or name.startswith(f"{tool}.")
