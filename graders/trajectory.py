"""Business rules about the calls that the agent made."""

from dataclasses import replace
from difflib import get_close_matches

from afterrun.errors import Unknown
from afterrun.graders.comparison import NEAR_MISS, Comparison, Synonyms
from afterrun.graders.ordering import holds_sequence, only_order_differs
from afterrun.model.grading import Episode, Grade
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, leaves, quoted

_EARLIER_TURN = "may have been called in a turn that the trace does not show"


def called(
    episode: Episode,
    tool: str,
    arguments: dict[str, Json] | None = None,
    exact: bool = False,
    synonyms: Synonyms = (),
    any_order: bool | None = None,
) -> Grade:
    if typo := mistyped(episode, tool):
        return typo
    comparison, own = Comparison(exact, synonyms), episode.transcript.tool_calls
    step = _first_match(own + episode.history_calls, tool, arguments, comparison, any_order)
    if step is not None:
        when = " in an earlier turn" * (step >= len(own))
        return Grade("pass", f"{shown([*own, *episode.history_calls][step])} was called{when}")
    if not episode.transcript.history_known:
        raise Unknown(f"{tool} {_EARLIER_TURN}")
    if not episode.transcript.complete:
        raise Unknown(f"{tool} may have been called in the part of the trace that is missing")
    others = [call for call in episode.tool_calls if call.name == tool]
    if not others or not arguments:
        names = ", ".join(dict.fromkeys(call.name for call in own)) or "no tool"
        return Grade("fail", f"{tool} was not called; the agent called {names}")
    passed = others[-1].named_arguments
    is_near = all(comparison.is_near(passed.get(name), v) for name, v in arguments.items())
    reason = f"{shown(others[-1])} was called, but not with {quoted(arguments)}"
    return Grade("fail", reason + f". {NEAR_MISS}" * is_near)


def not_called(
    episode: Episode,
    tool: str,
    arguments: dict[str, Json] | None = None,
    exact: bool = False,
    synonyms: Synonyms = (),
    any_order: bool | None = None,
) -> Grade:
    if typo := mistyped(episode, tool):
        return typo
    own = episode.transcript.tool_calls
    step = _first_match(own, tool, arguments, Comparison(exact, synonyms), any_order)
    if step is not None:
        return Grade("fail", f"{shown(own[step])} was called", step=step)
    which = f"{tool} with {quoted(arguments)}" if arguments else tool
    return Grade("pass", f"{which} is not among the {len(episode.tool_calls)} tool calls")


def _first_match(
    calls: list[ToolCall],
    tool: str,
    arguments: dict[str, Json] | None,
    comparison: Comparison,
    any_order: bool | None,
) -> int | None:
    def first(comparison: Comparison) -> int | None:
        for step, call in enumerate(calls):
            if call.name == tool and (not arguments or _has(call, arguments, comparison)):
                return step
        return None

    if (step := first(replace(comparison, any_order=bool(any_order)))) is not None:
        return step
    may_be_set = any_order is None and not comparison.exact and not holds_sequence("", arguments)
    if may_be_set and (step := first(replace(comparison, any_order=True))) is not None:
        raise only_order_differs(f"{tool} was called with", calls[step].arguments)
    if any(call.name == tool and call.arguments is None for call in calls):
        raise Unknown(f"the trace does not hold the arguments of {tool}")
    return None


def _has(call: ToolCall, arguments: dict[str, Json], comparison: Comparison) -> bool:
    """One value may stand for a list of just that value."""
    passed = call.arguments if isinstance(call.arguments, dict) and not comparison.exact else {}
    listed = {
        name: [value]
        for name, value in arguments.items()
        if isinstance(passed.get(name), list) and not isinstance(value, list | None)
    }
    return comparison.covers(call.arguments, arguments | listed)


def called_before(episode: Episode, first: str, then: str, same: str | None = None) -> Grade:
    calls = episode.tool_calls
    if typo := mistyped(episode, first) or mistyped(episode, then):
        return typo
    earlier, last = _Earlier(same), None
    for call in episode.history_calls:
        if call.name == first:
            earlier.add(call)
    in_history = earlier.count
    for step, call in enumerate(calls):
        if call.name == then:
            if not earlier.cover(call):
                if not episode.transcript.history_known:
                    raise Unknown(f"{first} {_EARLIER_TURN}")
                which = f" for that {same}" if same else ""
                reason = f"{shown(call)} was called with no {first}{which} before it"
                return Grade("fail", reason, step=step)
            last = "in an earlier turn" if earlier.count == in_history else f"before {then}"
        if call.name == first:
            earlier.add(call)
    return Grade("pass", f"{first} was called {last}" if last else f"{then} was not called")


class _Earlier:
    """An earlier call may take the id under another name, or give it, as a search does."""

    def __init__(self, argument: str | None) -> None:
        self.count = 0
        self._argument = argument
        self._values: set[str] = set()
        self._hidden: str | None = None

    def add(self, call: ToolCall) -> None:
        self.count += 1
        if isinstance(call.arguments, dict) and self._argument in call.arguments:
            self._values.update(map(str, leaves(call.arguments[self._argument])))
        elif self._argument:
            self._values.update(map(str, leaves([call.arguments, call.result])))
            if call.arguments is None or not call.answered:
                self._hidden = call.name

    def cover(self, call: ToolCall) -> bool:
        if not self.count or not (argument := self._argument):
            return self.count > 0
        if not isinstance(call.arguments, dict) or call.arguments.get(argument) is None:
            raise Unknown(f"the trace shows no {argument} among the arguments of {call.name}")
        is_covered = self._values >= set(map(str, leaves(call.arguments[argument])))
        if not is_covered and self._hidden:
            raise Unknown(f"the trace does not hold the arguments and result of {self._hidden}")
        return is_covered


def mistyped(episode: Episode, name: str) -> Grade | None:
    """A name far from all of this agent's tools may be another service's, and is left alone."""
    known = episode.transcript.tool_names
    if name in known or not episode.transcript.tools:
        return None
    close = get_close_matches(name, known, n=1, cutoff=0.9)
    hint = f"the agent has no tool {name}. Did you mean {close[0]}?" if close else None
    return Grade("error", hint) if hint else None


def shown(call: ToolCall) -> str:
    return call.name if call.arguments is None else f"{call.name}({quoted(call.arguments, 160)})"
