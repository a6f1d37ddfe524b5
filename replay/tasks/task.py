"""Task files: one test each, as plain data.

Messages in OpenAI's chat form, as tasks hold them and agents get them.

The tool definitions for an agent that has none of its own: the rebuilt one, or an MCP client.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from afterrun.collector.conversation import as_messages
from afterrun.collector.messages import read_messages
from afterrun.errors import AfterrunError, Unknown, suggest
from afterrun.model.outcome import Outcome
from afterrun.model.transcript import Message, ToolCall, ToolDefinition, calls_in
from afterrun.model.values import Json, as_text, dump_json
from afterrun.project.settings import Project
from afterrun.project.yaml_files import Section, YamlFile, short_path
from afterrun.replay.environment.environment import Environment
from afterrun.replay.simulators.protocol import RECORDS_SIMULATOR, CallContext
from afterrun.replay.simulators.records.recordings import Recording
from afterrun.replay.simulators.records.rules import Rules, as_data
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.simulators.registry import load_rules, make_simulators
from afterrun.replay.tasks.harness_file import Harness, read_harness

_SUFFIXES = (".yaml", ".yml")

log = logging.getLogger(__name__)


def _iso_time(text: Json) -> datetime:
    try:
        moment = datetime.fromisoformat(as_text(text))
    except ValueError:
        raise ValueError(f"write {text} year first, as in 2026-03-01T14:30:00Z.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _one_call(entry: dict[str, Json]) -> dict[str, Json]:
    if len(entry) != 1 or not isinstance(next(iter(entry.values())), dict | None):
        raise ValueError("write each call as `- tool_name: {argument: value}`.")
    return entry


def _chat_message(message: dict[str, Json]) -> dict[str, Json]:
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise ValueError("give each message a `role`, and `content` or `tool_calls`.")
    return message


Key = Annotated[str, BeforeValidator(as_text)]


class Reference(Section):
    """One way to solve the task."""

    calls: list[Annotated[dict[str, Json], AfterValidator(_one_call)]] = []
    answer: str | None = None


class RecordedCall(Section):
    """With neither `result` nor `error`, the tool's rule gives what came of it."""

    tool: str
    arguments: Json = None
    result: Json = None
    error: str | None = None
    found: list[Key] | None = None
    """The keys of the records that it listed."""
    refused: bool = False
    overrides_rule: bool = False
    """The tool's rule gives another answer, so this result is served whatever the seed holds."""

    def as_call(self) -> ToolCall:
        answered = self.error is not None or "result" in self.model_fields_set
        return ToolCall(self.tool, self.arguments, self.result, self.error, answered)


class Recorded(Section):
    """What the agent did in the transcript that the task was made from."""

    transcript: Key | None = None
    session: Key | None = None
    model: Key | None = None
    failed: list[str] = []
    """The live graders that it failed."""
    causes: list[Key] = []
    """The groups in `afterrun failures` that this task stands for."""
    calls: list[RecordedCall] = []
    replies: list[str] = []
    """What it said before each of the task's `turns`."""
    answer: str | None = None
    error: str | None = None
    """Why it crashed."""


class User(Section):
    """What a simulated user knows, besides the task's `input` and `turns`."""

    goal: str | None = None
    facts: list[str] = []


class TaskFile(Section):
    format: Literal[1] = 1
    suite: Literal["regression", "capability"] = "regression"
    expected_pass_rate: float = Field(default=0.95, gt=0, le=1)
    description: str | None = None
    history: list[Annotated[dict[str, Json], AfterValidator(_chat_message)]] = []
    input: str
    turns: list[str] = []
    """The user's later messages."""
    user: User | None = None
    """With it, a model plays the user after `input`."""
    harness: Key | None = None
    """The name of the files in evals/harnesses that hold the prompt, tools and settings."""
    prompt_values: dict[str, str] = {}
    """By the text of the harness's prompt, what this task has in its place."""
    context: dict[str, Json] = {}
    tools: list[ToolDefinition] = []
    """For `valid_arguments`, where the agent's own spans do not declare them."""
    now: Annotated[datetime, BeforeValidator(_iso_time)] | None = None
    seed: dict[str, dict[str, dict[str, Json]]] = {}
    partial: dict[str, list[Key]] = {}
    """The keys, by table, of seed records that were seen only in part."""
    borrowed: dict[str, list[str]] = {}
    """By where they came from, the records that the conversation itself did not show."""
    seeds: dict[str, Json] = {}
    """The seeds of the simulators other than records, by each simulator's name."""
    recordings: list[RecordedCall] = []
    """Further answers of the real tools, each given while the state was the seed."""
    graders: list[Json] = []
    reference: Reference | None = None
    recorded: Recorded = Recorded()

    @model_validator(mode="after")
    def _partial_records_are_seeded(self) -> Self:
        for table, keys in self.partial.items():
            if stray := [key for key in keys if key not in self.seed.get(table, {})]:
                raise ValueError(f"`partial` lists {table}.{stray[0]}. Add it to `seed`.")
        return self

    @model_validator(mode="after")
    def _each_turn_has_its_reply(self) -> Self:
        if (replies := len(self.recorded.replies)) not in (0, len(self.turns)) and self.turns:
            raise ValueError(
                f"`turns` has {len(self.turns)} and `recorded.replies` has {replies}. Give what "
                "the agent said before each turn, or remove `replies`."
            )
        return self


@dataclass(frozen=True)
class Task:
    id: str
    spec: TaskFile
    file: YamlFile
    rules: Rules

    @classmethod
    def of(cls, file: YamlFile, rules: Rules) -> "Task":
        return cls(file.path.stem, file.parse(TaskFile), file, rules)

    @cached_property
    def version(self) -> str:
        """Of what a trial meets. Which suite it is in makes no difference to that."""
        apart = {"suite", "expected_pass_rate", "description", "borrowed"}
        content = self.spec.model_dump(mode="json", exclude=apart, exclude_defaults=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]

    @cached_property
    def harness(self) -> Harness | None:
        """Read only when asked for, since an agent with code of its own does without."""
        if (name := self.spec.harness) is None:
            return None
        projects = [*map(Project, self.file.path.parents), Project.find()]
        paths = (project.harnesses_dir / f"{name}.yaml" for project in projects)
        if path := next(filter(Path.is_file, paths), None):
            return read_harness(path)
        raise self.file.error(
            ["harness"], f"there is no evals/harnesses/{name}.yaml. Restore it, or promote again."
        )

    def environment(self) -> Environment:
        """A fresh one each time."""
        spec = self.spec
        partial = {(table, key) for table, keys in spec.partial.items() for key in keys}
        known_to_user = spec.user and [spec.user.goal, spec.user.facts]
        said = [spec.input, spec.turns, spec.history, known_to_user or []]
        runs = [
            [
                Recording(call.as_call(), call.found, overrides_rule=call.overrides_rule)
                for call in run
                if not call.refused
            ]
            for run in (spec.recorded.calls, *([call] for call in spec.recordings))
        ]
        if stray := sorted(spec.seeds.keys() - self.rules.claimed.values()):
            raise self.file.error(
                ["seeds", stray[0]],
                f"there is no simulator {stray[0]}. Add it to SIMULATORS in evals/tools.py, or "
                "remove its seed.",
            )
        environment = Environment(make_simulators(self.rules, said, runs))
        seeds = spec.seeds | {RECORDS_SIMULATOR: Seed(spec.seed, partial)}
        environment.start(seeds, CallContext(spec.context, spec.now))
        return environment

    def reference_outcome(self) -> Outcome:
        if self.spec.reference is None:
            raise Unknown("the task has no `reference` to compare with")
        with closing(self.environment()) as environment:
            for call in self.spec.reference.calls:
                environment.call(*next(iter(call.items())))
            return environment.outcome

    @property
    def recorded_calls(self) -> list[ToolCall]:
        return [call.as_call() for call in self.spec.recorded.calls]

    @property
    def history(self) -> list[Message]:
        return as_messages(read_messages(self.spec.history))

    @property
    def tool_names(self) -> set[str]:
        reference = self.spec.reference.calls if self.spec.reference else []
        return {call.name for call in self.recorded_calls}.union(self.rules.tools, *reference)


def load_task(path: str | os.PathLike[str]) -> Task:
    """Reads a task file, with the tool rules of its project. It needs no database."""
    file = YamlFile.read(Path(path).resolve())
    rule_files = [Project(folder).rules_path for folder in file.path.parents]
    nearest = next(filter(Path.exists, rule_files), Project.find().rules_path)
    return Task.of(file, load_rules(nearest))


def find_tasks(project: Project, wanted: Sequence[str]) -> list[Task]:
    paths: dict[str, Path] = {}
    for path in task_paths(project, wanted):
        if paths.setdefault(path.stem, path) != path:
            raise AfterrunError(
                f"{short_path(paths[path.stem])} and {short_path(path)} have the same name. Rename one."
            )
    rules = load_rules(project.rules_path)
    return [Task.of(YamlFile.read(path), rules) for path in paths.values()]


def task_paths(project: Project, wanted: Sequence[str]) -> list[Path]:
    """By name, file or folder; with nothing asked for, all of the project's."""
    named = [path for name in wanted for path in _paths(project, name)]
    return list(dict.fromkeys(named or _paths(project, None)))


def tasks_by_cause(project: Project) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in files_in(project.tasks_dir):
        try:
            for cause in _causes_in(path, path.stat().st_mtime_ns):
                found.setdefault(cause, []).append(path.stem)
        except (AfterrunError, OSError) as problem:
            log.warning("a task was passed over: %s", problem)
    return found


@lru_cache(10_000)
def _causes_in(path: Path, _changed_at: int) -> list[str]:
    """A server is asked again and again, and YAML is slow to read."""
    return YamlFile.read(path).parse(TaskFile).recorded.causes


def _paths(project: Project, name: str | None) -> list[Path]:
    own = files_in(project.tasks_dir)
    if name is not None and (named := [path for path in own if name in (path.stem, path.name)]):
        return named
    place = project.tasks_dir if name is None else Path(name).resolve()
    if found := [place] if place.is_file() else files_in(place):
        return found
    if name is None or place.is_dir() or not own:
        folder = short_path(place if place.is_dir() else project.tasks_dir)
        raise AfterrunError(f"there are no tasks in {folder}. Make one with `afterrun promote ID`.")
    raise AfterrunError(f"there is no task {name}. {suggest(name, [p.stem for p in own])}")


def files_in(folder: Path) -> list[Path]:
    files = (path for path in folder.rglob("*") if not path.name.startswith("."))
    return sorted(path for path in files if path.suffix.lower() in _SUFFIXES)


def as_chat(messages: list[Message]) -> list[dict[str, Json]]:
    """That form needs an id and a result for every call."""
    chat: list[dict[str, Json]] = []
    for message in (message for message in messages if not message.nested):
        entry: dict[str, Json] = {"role": message.role, "content": message.content}
        chat.append(entry)
        for call in message.tool_calls:
            call_id = call.id or f"call_{len(chat)}"
            function = {"name": call.name, "arguments": as_text(call.arguments or {})}
            entry.setdefault("tool_calls", []).append(
                {"id": call_id, "type": "function", "function": function}
            )
            shown_to_model = f"Error: {call.error}" if call.error else as_text(call.result)
            chat.append({"role": "tool", "tool_call_id": call_id, "content": shown_to_model})
    return chat


_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object"}


def offered_tools(task: Task) -> list[ToolDefinition]:
    """Those that were declared. Where none was, all that the task and the rules know."""
    shared = {tool.name: tool for tool in task.harness.tools} if task.harness else {}
    own = {tool.name: tool for tool in task.spec.tools}
    names = [*shared, *own] if shared else [*own, *sorted(task.tool_names)]
    offered = []
    for name in dict.fromkeys(names):
        known = [tools[name] for tools in (own, shared) if name in tools]
        description = next((tool.description for tool in known if tool.description), None)
        schemas = (tool.parameters for tool in known if isinstance(tool.parameters, dict))
        schema = next(schemas, None) or _worked_out(name, task)
        offered.append(ToolDefinition(name, description, {"type": "object"} | schema))
    return offered


def _worked_out(name: str, task: Task) -> dict[str, Json]:
    """The arguments that its rule reads and its calls passed: names and types, never values."""
    rule = task.rules[name]
    read = rule.arguments_shown() | {rule.searches, rule.limit_argument}
    read |= set(re.findall(r"\bargs\.(\w+)", dump_json(as_data(rule))))
    properties: dict[str, Json] = {argument: {} for argument in sorted(filter(None, read))}
    reference = task.spec.reference.calls if task.spec.reference else []
    solved = [ToolCall(*step) for entry in reference for step in entry.items()]
    for call in [*calls_in(task.history), *task.recorded_calls, *solved]:
        if call.name == name and isinstance(call.arguments, dict):
            properties |= {key: _schema_of(value) for key, value in call.arguments.items()}
    return {"properties": properties}


def _schema_of(value: Json) -> dict[str, Json]:
    if isinstance(value, list):
        return {"type": "array", "items": _schema_of(value[0]) if value else {}}
    return {"type": _TYPES[type(value)]} if type(value) in _TYPES else {}
