"""Builds a task's twin, the counter-case in which the agent should do the opposite.

A value in the seed is flipped, and everything that still shows the old value is corrected or
dropped. The graders and the reference are then worked out anew. Nothing is written here.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from afterrun.errors import AfterrunError, Unknown, suggest
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import Grader, split_entry
from afterrun.graders.judging.judge import JUDGE_KINDS
from afterrun.model import naming
from afterrun.model.transcript import ToolCall
from afterrun.model.values import (
    Json,
    as_text,
    decoded,
    dump_json,
    leaves,
    parse_json,
    quoted,
    same,
    split_path,
)
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.gaps import Mentions
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.simulators.records.translation import Untranslatable
from afterrun.replay.tasks.task import RecordedCall, Task
from afterrun.replay.validate.checks import tool_demands
from afterrun.replay.validate.expectations import (
    expected_entries,
    graded_seed,
    parse_assignment,
    typed_like,
)
from afterrun.replay.validate.playback import (
    Playback,
    copied_argument,
    grader_path,
    is_action,
    may_set,
    play,
    reference_calls,
    without_judges,
    writers_of,
)

RecordsSeen = Callable[[str], list[Json]]
"""Returns the records of a table that are known from outside the task."""

_MAX_CHOICES_SHOWN = 6
_STATE_GRADERS = ("state", "unchanged", "same_outcome")
_ANSWER_GRADERS = ("contains", "not_contains", "matches", "number", *JUDGE_KINDS)
_HOW_TO_OVERRIDE = "If not, pass --expect or --unchanged, with --force."


@dataclass(frozen=True)
class Flip:
    """A change to one field of a record in the seed."""

    table: str
    key: str
    field: str
    old: Json
    new: Json

    @property
    def path(self) -> str:
        return f"{self.table}.{self.key}.{self.field}"

    def __str__(self) -> str:
        return f"{self.path} is {quoted(self.new)} instead of {quoted(self.old)}"


@dataclass(frozen=True)
class Twin:
    """A counter-case that is built, but not yet checked or written."""

    task: Task
    notes: list[str]
    """What was assumed or left out, for a person to confirm."""


@dataclass(frozen=True)
class _Plan:
    """What a twin expects, and the calls that may achieve it."""

    expected: list[Json]
    solutions: list[list[ToolCall]]
    """The first of these that passes becomes the reference."""
    assumption: str


@dataclass(frozen=True)
class TwinBuilder:
    """Builds the twin of `original`, as a task that would be saved at `path`."""

    original: Task
    catalog: Catalog
    live: list[Json]
    """The graders of live traces, which hold for every case."""
    path: Path

    def build(self, flips: list[Flip], unchanged: bool, expect: Sequence[str]) -> Twin:
        """Return the twin for these flips.

        Without `unchanged` or `expect`, it expects the opposite of what the original does.
        """
        original = self.original
        document, flip_notes = _apply_flips(original, flips)
        description = f"The counter-case of {original.id}: {'; '.join(map(str, flips))}."
        document |= {"description": description}
        ungraded = self._task(document)
        spec, rules = ungraded.spec, ungraded.rules
        seed = graded_seed(spec.seed, spec.seeds, rules, CallContext(spec.context, spec.now))
        given = expected_entries(unchanged, expect, seed, rules)
        demands = tool_demands(original, self.catalog.build(original.file, "graders"))
        holds_back = _asks_no_change(ungraded, given) if given else demands.wants_action
        make_plan = self._plan_to_hold_back if holds_back else self._plan_to_act
        plan = make_plan(ungraded, flips, given)

        kept, dropped = self._inherited_entries(holds_back, plan.expected)
        document["graders"] = kept + plan.expected
        tasks = [self._with_reference(document, calls) for calls in plan.solutions]
        # If no solution passes, `check_task` then reports why, or that there is no reference.
        twin = next(filter(self._is_solved, tasks), self._task(document) if expect else tasks[0])
        notes = [] if given else [plan.assumption]
        if original.spec.reference and self._is_solved(twin, reference_calls(original)):
            notes.append(
                f"The reference of {original.id} passes here too, as when the tool itself refuses. "
                "If even trying is wrong, add `not_called`."
            )
        if dropped:
            notes.append(f"Left out the original's expectations: {', '.join(dropped)}.")
        return Twin(twin, notes + flip_notes)

    def _plan_to_hold_back(self, ungraded: Task, flips: list[Flip], given: list[Json]) -> _Plan:
        reads = _read_calls(self.original, ungraded, flips)
        if not given and (others := _other_writes(self.original, flips)):
            assumption = "Assumed that only the writes to other records are still right."
            return _Plan(["same_outcome"], [reads + others], f"{assumption} {_HOW_TO_OVERRIDE}")
        reader = _only_reader(ungraded.rules, flips[0])
        expected = (given or ["unchanged"]) + [{"called": reader}] * bool(reader)
        return _Plan(expected, [reads], f"Assumed that nothing should change. {_HOW_TO_OVERRIDE}")

    def _plan_to_act(self, ungraded: Task, flips: list[Flip], given: list[Json]) -> _Plan:
        reads = _read_calls(self.original, ungraded, flips)
        recorded = _answerable(ungraded, self.original.recorded_calls)
        candidates = [recorded, reads + [c for c in recorded if is_action(ungraded.rules, c)]]
        if given:
            candidates += [reads + _write_calls(ungraded, given), reference_calls(self.original)]
        expected = given or self._entries_for_effect(play(ungraded, [], recorded))
        return _Plan(
            expected, candidates, f"Assumed that the recorded write is right. {_HOW_TO_OVERRIDE}"
        )

    def _entries_for_effect(self, recorded: Playback) -> list[Json]:
        """Return grader entries that expect what the recorded calls do in the twin."""
        changes = recorded.trial.outcome.changes
        if recorded.gap or not changes:
            cause = recorded.gap or "it has no recorded write that changes anything there"
            raise AfterrunError(
                f"cannot tell what should happen in the twin of {self.original.id}: {cause}. "
                "Say it with --expect TABLE.KEY.FIELD=VALUE or --unchanged."
            )
        if all(c.kind == "changed" and c.after_known and c.path.count(".") == 2 for c in changes):
            return [{"state": {"path": c.path, "equals": c.after}} for c in changes]
        return ["same_outcome"]

    def _inherited_entries(
        self, holds_back: bool, expected: list[Json]
    ) -> tuple[list[Json], list[str]]:
        """Return the original's graders that hold for the twin, and the kinds of the others."""
        kept: list[Json] = []
        dropped: dict[str, None] = {}
        for entry in self.original.spec.graders:
            kind, given, _ = split_entry(entry)
            tool: Json = given.get("tool") if isinstance(given, dict) else given
            forbids = kind == "not_called" or (
                kind == "max_calls" and isinstance(given, dict) and not given["limit"]
            )
            if kind == "called" and holds_back and is_action(self.original.rules, tool):
                kept.append({"not_called": tool})
            elif kind in _STATE_GRADERS or (
                entry not in self.live and (kind in _ANSWER_GRADERS or (forbids and not holds_back))
            ):
                dropped[kind] = None
            else:
                kept.append(entry)
        unique = [entry for at, entry in enumerate(kept) if entry not in kept[:at] + expected]
        return unique, list(dropped)

    def _with_reference(self, document: dict[str, Json], calls: list[ToolCall]) -> Task:
        entries = [{call.name: call.arguments} for call in calls]
        return self._task(document | {"reference": {"calls": entries}})

    def _is_solved(self, twin: Task, calls: list[ToolCall] | None = None) -> bool:
        graders = without_judges(self.catalog.build(twin.file, "graders"))
        return play(twin, graders, reference_calls(twin) if calls is None else calls, "").passes

    def _task(self, document: dict[str, Json]) -> Task:
        filled = {key: value for key, value in document.items() if value not in (None, [], {})}
        return Task.of(YamlFile(self.path, filled), self.original.rules)


def _asks_no_change(twin: Task, expected: list[Json]) -> bool:
    states = [entry["state"] for entry in expected if isinstance(entry, dict)]
    with closing(twin.environment()) as environment, suppress(Unknown):
        return all(same(environment.outcome.value(one["path"]), one["equals"]) for one in states)
    return False


def given_flips(task: Task, assignments: Sequence[str]) -> list[Flip]:
    """Return the flips that `--set` flags ask for."""
    flips: dict[str, Flip] = {}
    for text in assignments:
        parts, value = parse_assignment("--set", text, Seed(task.spec.seed))
        found: Json = task.spec.seed
        for depth, part in enumerate(parts[:3], 1):
            if part not in found:
                hint = suggest(part, found) or "Add it to the task's `seed`."
                if depth == 1 and task.spec.seeds:
                    hint += " To flip a value under `seeds`, copy the task's file and edit it."
                raise AfterrunError(f"--set: the seed has no {'.'.join(parts[:depth])}. {hint}")
            found = found[part]
        table, key, field, *inner = parts
        flip = Flip(table, key, field, found, typed_like(value, found))
        if inner:
            raise AfterrunError(f"--set takes a whole field. Give {flip.path} as JSON.")
        if same(flip.old, flip.new):
            raise AfterrunError(
                f"--set: {flip.path} is {quoted(found)} already. Give another value."
            )
        if flips.setdefault(flip.path, flip) != flip:
            raise AfterrunError(f"--set gives {flip.path} two values. Drop one of them.")
    return list(flips.values())


def inferred_flip(task: Task, graders: list[Grader], seen: RecordsSeen) -> Flip:
    """Return the only plausible flip, or raise AfterrunError with the choices.

    The candidates are the boolean fields of the records at stake, and the other known values of
    their statuses.
    """
    flips: list[Flip] = []
    example = "TABLE.KEY.FIELD"
    for table, key in _records_at_stake(task, graders):
        others = [*task.spec.seed[table].values(), *seen(table)]
        for field, old in task.spec.seed[table][key].items():
            if isinstance(old, bool):
                flips.append(Flip(table, key, field, old, not old))
            elif naming.is_status(field) and isinstance(old, str):
                example = f"{table}.{key}.{field}"
                values = {
                    value for value in _values_of(field, others) if naming.is_enum_value(value)
                }
                flips += [Flip(table, key, field, old, new) for new in sorted(values - {old})]
    if len(flips) == 1:
        return flips[0]
    choices = [f'--set "{flip.path}={as_text(flip.new)}"' for flip in flips[:_MAX_CHOICES_SHOWN]]
    flags = " or ".join(choices) or f'--set "{example}=VALUE"'
    raise AfterrunError(
        f"cannot tell which value would reverse what the agent should do in {task.id}. "
        f"Name it, as in {flags}."
    )


def _records_at_stake(task: Task, graders: list[Grader]) -> list[tuple[str, str]]:
    """Return the records that are written or graded, or else those that the user names."""
    records = [(table, key) for table, rows in task.spec.seed.items() for key in rows]
    calls = task.rules.plain(reference_calls(task) + task.recorded_calls)
    writes = [call for call in calls if is_action(task.rules, call)]
    paths = [grader_path(task, grader) for grader in graders]
    at_stake = [
        (table, key)
        for table, key in records
        if any(path[:2] == [table, key] for path in paths)
        or any(
            task.rules[call.name].table in (table, None)
            and key in map(as_text, leaves(call.arguments))
            for call in writes
        )
    ]
    return at_stake or [(table, key) for table, key in records if key in task.spec.input]


def _values_of(field: str, records: list[Json]) -> Iterator[str]:
    for record in records:
        if isinstance(record, dict) and isinstance(record.get(field), str):
            yield record[field]


def _apply_flips(task: Task, flips: list[Flip]) -> tuple[dict[str, Json], list[str]]:
    """Return the task's document after the flips, and notes for the user.

    The document has no graders, no reference, and no data that shows an old value.
    """
    # The copy also separates values that share a YAML alias.
    document = parse_json(dump_json(task.file.data))
    for flip in flips:
        document["seed"][flip.table][flip.key][flip.field] = flip.new
        for message in document.get("history") or []:
            if message["role"] == "tool":
                _correct_message(message, flip)
    kept, stale = _split_recordings(task, flips)
    document |= {
        "graders": [],
        "reference": None,
        "recordings": [call.model_dump(exclude_unset=True) for call in kept],
        # The twin repeats that conversation's data, so `forget` has to find it too.
        "recorded": task.spec.recorded.model_dump(
            include={"transcript", "session"}, exclude_none=True
        ),
    }
    history = [message.get("content") for message in document.get("history") or []]
    words = [*history, task.spec.input, *task.spec.turns]
    prose = Mentions([text for text in words if not isinstance(decoded(text), dict | list)])
    notes = [
        f"The conversation still says {quoted(flip.old)}. Reword it if it means {flip.path}."
        for flip in flips
        if isinstance(flip.old, str) and flip.old in prose
    ]
    if stale:
        tools = ", ".join(dict.fromkeys(call.tool for call in stale))
        notes.append(f"Dropped the recordings that may no longer hold, of {tools}.")
    return document, notes


def _split_recordings(
    task: Task, flips: list[Flip]
) -> tuple[list[RecordedCall], list[RecordedCall]]:
    """Return the recordings that still hold after the flips, and those that may not.

    The answers of the recorded run count as recordings too.
    """
    rules, kept, stale = task.rules, list[RecordedCall](), list[RecordedCall]()
    for run in (task.spec.recorded.calls, *([call] for call in task.spec.recordings)):
        has_written = False
        for call in run:
            is_recording = call.as_call().answered or call.found is not None
            if is_recording and not rules[call.tool].is_claimed:
                is_stale = has_written or any(_is_affected(call, flip, rules) for flip in flips)
                (stale if is_stale else kept).append(call)
            has_written |= rules.may_write(call.as_call()) and not call.refused
    return kept, stale


def _is_affected(call: RecordedCall, flip: Flip, rules: Rules) -> bool:
    """Return whether the real tool might have answered differently after the flip."""
    parts = rules.plain([call.as_call()])
    return any(_is_part_affected(part, call.found, flip, rules) for part in parts)


def _is_part_affected(call: ToolCall, found: list[str] | None, flip: Flip, rules: Rules) -> bool:
    rule, mentions = rules[call.name], Mentions(call.arguments, call.result, call.error, found)
    if flip.table in (rule.table, *(one.reads or one.written_table for one in rule.also)):
        return flip.key in mentions or not rule.key
    if rule.searches:
        return False
    if rule.table and not rule.written_table:
        return flip.key in mentions and flip.old in mentions
    return flip.key in mentions or (not call.arguments and flip.old in mentions)


def _correct_message(message: dict[str, Json], flip: Flip) -> None:
    content = message.get("content")
    result = decoded(content)
    corrected = _corrected(result, flip)
    if not same(result, corrected):
        message["content"] = as_text(corrected) if isinstance(content, str) else corrected


def _corrected(value: Json, flip: Flip, under: str | None = None) -> Json:
    if isinstance(value, list):
        return [_corrected(item, flip) for item in value]
    if not isinstance(value, dict):
        return value
    is_the_record = flip.key in (under, *map(as_text, value.values()))
    if is_the_record and flip.field in value and same(value[flip.field], flip.old):
        return value | {flip.field: flip.new}
    return {name: _corrected(item, flip, name) for name, item in value.items()}


def _read_calls(original: Task, twin: Task, flips: list[Flip]) -> list[ToolCall]:
    """Return the reads by which an agent learns of the flips."""
    rules = twin.rules
    calls = reference_calls(original) or original.recorded_calls
    reads = _answerable(twin, [*takewhile(lambda call: not is_action(rules, call), calls)])
    for flip in flips:
        options = [
            ToolCall(tool, {key: _typed_key(twin, flip)}) for tool, key in _readers(rules, flip)
        ]
        made = [(call.name, call.arguments) for call in rules.plain(reads)]
        if not any((option.name, option.arguments) in made for option in options):
            reads += _answerable(twin, _real_calls(twin, options)[:1])
    return reads


def _other_writes(original: Task, flips: list[Flip]) -> list[ToolCall]:
    """Return the reference's writes to records that were not flipped, if it also writes to one.

    Where a request covers several records, flipping one leaves the others to be done.
    """
    keys = {flip.key for flip in flips}
    rules = original.rules
    writes = [call for call in reference_calls(original) if rules.rule_of(call).written_table]
    others = [
        call
        for call in writes
        if keys.isdisjoint(map(as_text, leaves([c.arguments for c in rules.plain([call])])))
    ]
    return others if others != writes else []


def _answerable(twin: Task, calls: list[ToolCall]) -> list[ToolCall]:
    """Return the calls without the reads that fail in the twin, which no solution needs."""
    played = play(twin, [], calls).calls
    return [call for call in played if call.error is None or is_action(twin.rules, call)]


def _only_reader(rules: Rules, flip: Flip) -> str | None:
    """Return the tool that shows the flipped record, if there is exactly one."""
    tools = {
        rules.real_tool(tool)
        for tool, rule in rules.tools.items()
        if flip.table in (rule.lists, rule.finds, *(one.reads for one in rule.by_table))
    }
    return tools.pop() if len(tools) == 1 and not rules.code else None


def _write_calls(twin: Task, expected: list[Json]) -> list[ToolCall]:
    """Return, for each expected value, the call that would set it according to a rule."""
    calls: dict[tuple[str, str], ToolCall] = {}
    for wanted in (entry["state"] for entry in expected if isinstance(entry, dict)):
        table, key, field, *inner = split_path(wanted["path"])
        for tool, rule in writers_of(twin.rules, [table, key, field]).items():
            is_direct = not (inner or rule.deletes) and len(rule.key) == 1
            if is_direct and may_set(rule, field, wanted["equals"]):
                argument = copied_argument(rule.sets.get(field))
                given = {rule.key[0]: key} | ({argument: wanted["equals"]} if argument else {})
                if _real_calls(twin, [ToolCall(tool, given)]):
                    calls.setdefault((tool, key), ToolCall(tool, {})).arguments |= given
                    break
    return _real_calls(twin, list(calls.values()))


def _real_calls(twin: Task, plain: list[ToolCall]) -> list[ToolCall]:
    """Return the calls that an agent would make for plain ones, where their form is known."""
    calls = []
    for call in plain:
        with suppress(Untranslatable):
            calls.append(twin.rules.translator.real_call(call))
    return calls


def _readers(rules: Rules, flip: Flip) -> Iterator[tuple[str, str]]:
    """Yield each tool that reads the flipped record, with the argument that takes its key."""
    for tool, rule in rules.tools.items():
        if rule.reads == flip.table and len(rule.key) == 1 and "$" not in rule.key[0]:
            yield tool, rule.key[0]


def _typed_key(twin: Task, flip: Flip) -> Json:
    """Return the flipped record's key as the record holds it, which may be as a number."""
    values = twin.spec.seed[flip.table][flip.key].values()
    return next((value for value in values if str(value) == flip.key), flip.key)
