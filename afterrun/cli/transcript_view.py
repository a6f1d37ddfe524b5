"""One transcript, for a person to read."""

from collections.abc import Iterator

from rich.text import Text

from afterrun.api.operations import Explanation
from afterrun.cli.output import print_table, say, styled, verdict
from afterrun.model.grading import Grade
from afterrun.model.outcome import OutcomeSummary
from afterrun.model.transcript import Message, ToolCall, Transcript, how_it_ended
from afterrun.model.values import as_text, one_line, pluralize, quoted

_LONGEST_VALUE = 1000


def print_explanation(found: Explanation, with_history: bool, with_grades: bool = True) -> None:
    transcript = found.transcript
    say(styled(transcript.id, "bold"))
    say(styled(one_line(", ".join(_facts(transcript))), "dim"))
    if (trial := found.trial) and with_grades:
        say(
            f"Trial {trial.trial} of {trial.task_id} in run {trial.run_id}: ", verdict(trial.status)
        )
        for line in (trial.reason or "").splitlines():
            say(f"  {line}")
    if transcript.history and with_history:
        _heading("Earlier turns")
        print_table(None, _rows(transcript.history, []))
    _heading("Conversation")
    system = (
        [("system", one_line(transcript.system_prompt, 300))] if transcript.system_prompt else []
    )
    print_table(None, [*system, *_rows(transcript.messages, found.grades * with_grades)])
    if ending := how_it_ended(transcript):
        say("\n", styled(one_line(ending, _LONGEST_VALUE), "yellow"))
    _heading("Outcome")
    for line in _outcome_lines(found.outcome):
        say(one_line(line))
    if with_grades:
        _heading("Grades")
        print_grades(found.grades) if found.grades else say("none")
    if transcript.warnings:
        _heading("Warnings")
        for warning in transcript.warnings:
            say(one_line(warning))


def print_grades(grades: list[Grade]) -> None:
    rows = [(verdict(g.verdict), g.grader, tags(g), one_line(g.reason)) for g in grades]
    print_table(None, rows)


def tags(grade: Grade) -> Text:
    return styled(", ".join(filter(None, [grade.layer, "informs" * (not grade.gates)])), "dim")


def _heading(text: str) -> None:
    say("\n", styled(text, "bold"))


def _facts(transcript: Transcript) -> list[str]:
    t = transcript
    tokens = t.input_tokens is not None and t.output_tokens is not None
    facts = [
        t.service,
        t.started_at and f"{t.started_at:%Y-%m-%d %H:%M:%S} UTC",
        t.model,
        t.harness and f"harness {t.harness}",
        t.session_id and f"session {t.session_id}",
        t.user_id and f"user {t.user_id}",
        t.llm_calls and pluralize(t.llm_calls, "model call"),
        tokens and f"{t.input_tokens:,} tokens in and {t.output_tokens:,} out",
        t.cost_usd is not None and f"${t.cost_usd:.6f}",
    ]
    return [fact for fact in facts if isinstance(fact, str)]


def _rows(messages: list[Message], grades: list[Grade]) -> Iterator[tuple[str, str | Text]]:
    step = 0
    for message in messages:
        inside = f"  {one_line(message.agent or 'helper', 30)}: " if message.nested else ""
        if message.role == "retrieval":
            yield message.role, styled(one_line(message.content or "", _LONGEST_VALUE), "dim")
            continue
        if message.reasoning:
            yield f"{inside}thinks", styled(one_line(message.reasoning, _LONGEST_VALUE), "dim")
        if message.content:
            yield f"{inside}{one_line(message.role, 30)}", message.content
        for call in message.tool_calls:
            blamed = [g.grader for g in grades if g.verdict == "fail" and g.step == step]
            arguments = "?" if call.arguments is None else quoted(call.arguments, _LONGEST_VALUE)
            line = styled(one_line(f"{call.name} {arguments}"), "cyan")
            mark = styled(f"  <- fails {', '.join(blamed)}" if blamed else "", "red")
            yield f"{inside}call", Text.assemble(line, mark)
            yield "", _result(call)
            step += 1


def _result(call: ToolCall) -> Text:
    if call.error is not None:
        return styled(f"error: {one_line(call.error, _LONGEST_VALUE)}", "yellow")
    if not call.answered and call.result is None:
        return styled("no result in the trace", "dim")
    return styled(one_line(as_text(call.result), _LONGEST_VALUE), "dim")


def _outcome_lines(outcome: OutcomeSummary) -> list[str]:
    if outcome.changes is None:
        return [f"unknown: {outcome.unknown}"]
    return list(map(str, outcome.changes)) or ["nothing changed"]
