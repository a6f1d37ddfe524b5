"""A transcript to a task, with proof of whether the recorded behaviour fails it."""

import re
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from afterrun import yaml_files
from afterrun.errors import AfterrunError
from afterrun.graders.catalog import Catalog
from afterrun.model.grading import Grade, Graded
from afterrun.model.transcript import Message, ToolCall, Transcript, calls_in
from afterrun.model.values import Json, as_text, same
from afterrun.project import Project
from afterrun.replay.attempt import Attempt, Ending
from afterrun.replay.expectations import expected_entries, out_of_reach
from afterrun.replay.rules import Rule, Rules
from afterrun.replay.seed import recover_seed
from afterrun.replay.state import no_rule
from afterrun.replay.task import Task
from afterrun.replay.verdict import judge
from afterrun.yaml_files import YamlFile, shown


@dataclass(frozen=True)
class Wishes:
    name: str | None = None
    unchanged: bool = False
    expect: tuple[str, ...] = ()
    force: bool = False


@dataclass
class Promotion:
    task: str
    path: str
    transcript: str
    reproduced: bool
    """Whether the recorded behaviour fails the task."""
    grades: list[Grade]
    warnings: list[str] = field(default_factory=list)


def draft_task(project: Project, source: Graded, rules: Rules, wishes: Wishes) -> Task:
    """Checks everything that can be wrong, and writes nothing."""
    transcript = source.transcript
    history, turn = _split_at_last_turn(transcript)
    calls = calls_in(turn)
    seed = recover_seed(calls_in(history), calls, rules)
    partial: dict[str, list[str]] = {}
    for table, key in sorted(seed.partial):
        partial.setdefault(table, []).append(key)

    graders = list(project.config().live)
    for entry in expected_entries(wishes.unchanged, wishes.expect, seed, rules):
        if not any(same(entry, present) for present in graders):
            graders.append(entry)

    recorded = {
        "transcript": transcript.id,
        "session": transcript.session_id,
        "calls": list(map(_recorded_call, calls)),
        "answer": transcript.final_message,
    }
    document = {
        "format": yaml_files.FORMAT,
        "suite": "regression",
        "history": _as_chat(history, transcript),
        "input": _message_asked(turn[0], transcript),
        "context": {"user_id": transcript.user_id} if transcript.user_id else None,
        "now": transcript.started_at and transcript.started_at.isoformat(timespec="seconds"),
        "seed": seed.tables,
        "partial": partial,
        "graders": graders,
        "recorded": {key: value for key, value in recorded.items() if value},
    }
    document = {key: value for key, value in document.items() if value or key == "graders"}
    return Task.of(YamlFile(_path(project, source, wishes), document), rules)


def write_and_prove(task: Task, catalog: Catalog) -> Promotion:
    yaml_files.write(task.file.path, task.file.data)
    # The proof is of the file as it will be read, not of what was meant to go into it.
    task = Task.of(YamlFile.read(task.file.path), task.rules)
    attempt = Attempt(task)
    for call in task.recorded_calls:
        if isinstance(call.arguments, dict):
            attempt.call(call.name, call.arguments)
    ending = Ending("answered", task.spec.recorded.answer)
    trial = judge(attempt, ending, catalog.build(task.file, "graders"), 0)

    warnings = []
    if trial.status != "fail":
        cause = f"could not tell whether the recorded behaviour fails this task ({trial.reason})"
        if trial.status == "pass" or not trial.grades:
            cause = "the recorded behaviour does not fail this task, so it would not catch it"
        paths = [change.path for change in trial.outcome.changes or []]
        also = "" if "unchanged" in task.spec.graders else "--unchanged or "
        warnings.append(
            f"{cause}. Say what should have happened: promote again with --name {task.id} --force "
            f"and {also}--expect {paths[0] if paths else 'TABLE.KEY.FIELD'}=VALUE, "
            "or add a grader to the file."
        )
    warnings += out_of_reach(task)
    used = dict.fromkeys(call.name for call in task.recorded_calls)
    warnings += [no_rule(tool) for tool in used if task.rules.get(tool, Rule()).is_empty]
    warnings += [
        f"{table}.{key} was seen only in part: complete it in the seed and take it off `partial`, "
        "or an agent that reads it will be inconclusive"
        for table, keys in task.spec.partial.items()
        for key in keys
    ]
    source = task.spec.recorded.transcript or ""
    reproduced = trial.status == "fail"
    return Promotion(task.id, str(task.file.path), source, reproduced, trial.grades, warnings)


def _split_at_last_turn(transcript: Transcript) -> tuple[list[Message], list[Message]]:
    """The turn starts with the user's message. It is the last one in which tools were called."""
    messages = transcript.history + transcript.messages
    own = range(len(transcript.history), len(messages))
    end = max((at for at in own if messages[at].tool_calls), default=len(messages) - 1)
    starts = [
        at
        for at, message in enumerate(messages[: end + 1])
        if message.role == "user" and not message.nested
    ]
    if transcript.input is None or not starts:
        why = transcript.warnings[0] if transcript.warnings else "write the task by hand"
        raise AfterrunError(
            f"transcript {transcript.id[:12]} does not hold the user's message, so it cannot "
            f"become a task: {why}."
        )
    return messages[: starts[-1]], messages[starts[-1] :]


def _message_asked(opening: Message, transcript: Transcript) -> str | None:
    """As the agent got it, which may not be as its model did."""
    own = next((m for m in transcript.messages if m.role == "user" and not m.nested), None)
    return transcript.input if opening is own else opening.content


def _recorded_call(call: ToolCall) -> dict[str, Json]:
    entry = {"tool": call.name, "arguments": call.arguments}
    if call.error is not None:
        return entry | {"error": call.error}
    return entry | {"result": call.result} if call.answered else entry


def _as_chat(history: list[Message], transcript: Transcript) -> list[dict[str, Json]]:
    """OpenAI chat messages, which need an id and a result for every call."""
    chat: list[dict[str, Json]] = []
    for message in history:
        if message.nested:
            continue
        entry: dict[str, Json] = {"role": message.role, "content": message.content}
        chat.append(entry)
        for call in message.tool_calls:
            if not call.answered:
                raise AfterrunError(
                    f"the history of {transcript.id[:12]} has a call to {call.name} with no "
                    "result. Promote an earlier turn, or write the task by hand."
                )
            call_id = call.id or f"call_{len(chat)}"
            function = {"name": call.name, "arguments": as_text(call.arguments or {})}
            entry.setdefault("tool_calls", []).append(
                {"id": call_id, "type": "function", "function": function}
            )
            shown_to_model = f"Error: {call.error}" if call.error else as_text(call.result)
            chat.append({"role": "tool", "tool_call_id": call_id, "content": shown_to_model})
    return chat


def _path(project: Project, source: Graded, wishes: Wishes) -> Path:
    if wishes.name is None:
        failed = [grade.grader for grade in source.grades if grade.verdict == "fail"]
        stem = _slug(f"{failed[0][:50] if failed else 'task'}-{source.transcript.id[:8]}")
        numbered = (project.tasks_dir / f"{stem}-{n}.yaml".replace("-1.", ".") for n in count(1))
        return next(path for path in numbered if wishes.force or not path.exists())
    name = wishes.name.removesuffix(".yaml")
    if not re.fullmatch(r"\w[\w.-]{0,150}", name):
        raise AfterrunError(
            f"{name!r} cannot be a task's file name. Use letters, digits and dashes, "
            f"as in --name {_slug(name)[:60] or 'my-task'}."
        )
    path = project.tasks_dir / f"{name}.yaml"
    if path.exists() and not wishes.force:
        raise AfterrunError(f"{shown(path)} exists. Choose another --name, or add --force.")
    return path


def _slug(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text.lower()).strip("-")
