"""Leaves out of a task the recorded results that its seed and the rules give anyway.

The file is then smaller, and an edit to its seed is not overruled by a stale recording.

Keeps a trace's prompt, tools and settings once for all the tasks that have them.

Puts a task together from a transcript. It checks all that can be wrong, and writes nothing.
"""

import re
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field, replace
from difflib import SequenceMatcher
from itertools import count
from pathlib import Path

from afterrun.collector.assembly import harness_id, harness_parts
from afterrun.collector.attributes import under
from afterrun.errors import AfterrunError, Unknown
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import split_entry
from afterrun.model.grading import GradedTranscript
from afterrun.model.outcome import RecordId
from afterrun.model.results import Cause
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import ToolCall, ToolDefinition, Transcript, calls_in
from afterrun.model.values import Json, as_text, decoded, same
from afterrun.project import yaml_files
from afterrun.project.settings import Project
from afterrun.project.yaml_files import YamlFile, short_path
from afterrun.replay.environment.environment import Answer
from afterrun.replay.environment.recorded import reported_changes, with_reported
from afterrun.replay.promote import seed as additions
from afterrun.replay.promote.criteria import (
    LateStart,
    entries_with_list_order,
    inherited_entries,
    reference_from,
    refuse_late_start,
    refuse_unpassable,
    same_outcome_entry,
    within_seed,
)
from afterrun.replay.promote.privacy import AnonymisedTask, anonymise_task, fill_redaction_marks
from afterrun.replay.promote.seed import (
    MAX_BORROWED_BYTES,
    MAX_BORROWED_RECORDS,
    Borrower,
    RecordSource,
    SeedBuilder,
)
from afterrun.replay.promote.turns import Split, split_at
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.recordings import has_unknown_effect, recover_seed
from afterrun.replay.simulators.records.results import given_arguments, observed_records, scope_of
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.simulator import is_equal
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.tasks.harness_file import Harness, fill_prompt, read_harness, write_harness
from afterrun.replay.tasks.task import Task, as_chat, files_in
from afterrun.replay.validate.expectations import expected_entries

_MAX_ROUNDS = 8


def _full_entry(call: ToolCall) -> dict[str, Json]:
    entry = {"tool": call.name, "arguments": call.arguments}
    if call.error is not None:
        return entry | {"error": call.error}
    return entry | {"result": call.result} if call.answered else entry


def _recorded_entries(
    document: dict[str, Json], calls: list[ToolCall], rules: Rules, setting: CallContext
) -> list[Json]:
    """Return the entries for `recorded.calls`, such that each call gets its real answer again."""
    rules = replace(rules, code=None)  # the task should outlast the user's code
    entries = [_short_entry(call, rules, setting) for call in calls]
    for _ in range(_MAX_ROUNDS):  # putting one result back can change the answers after it
        earlier = list(entries)
        for at, answer in _replayed_answers(document, entries, calls, rules):
            call, is_kept = calls[at], entries[at].keys() & {"result", "error"}
            if is_kept and answer.source != "recorded" and not is_equal(answer, call):
                entries[at] = _full_entry(call) | {"overrides_rule": True}
            elif not is_kept and (answer.estimated or not is_equal(answer, call)):
                entries[at] = _full_entry(call)
        if entries == earlier:
            return entries
    return [_full_entry(call) | {"overrides_rule": True} for call in calls]


def _replayed_answers(
    document: dict[str, Json], entries: list[Json], calls: list[ToolCall], rules: Rules
) -> list[tuple[int, Answer]]:
    task = Task.of(YamlFile(Path(), document | {"recorded": {"calls": entries}}), rules)
    with closing(task.environment()) as environment:
        return [
            (at, environment.call(call.name, call.arguments))
            for at, call in enumerate(calls)
            if isinstance(call.arguments, dict)
        ]


def _short_entry(call: ToolCall, rules: Rules, setting: CallContext) -> dict[str, Json]:
    entry, rule = {"tool": call.name, "arguments": call.arguments}, rules[call.name]
    if not call.answered or has_unknown_effect(call, rules) or not isinstance(call.arguments, dict):
        return _full_entry(call)
    if is_refusal(call):
        return entry | {"refused": True}
    if rule.lists or rule.finds:
        seen = observed_records(call, rules, scope_of(given_arguments(call.arguments), setting))
        return entry | {"found": [sighting.key for sighting in seen]}
    return entry


_HARNESS_LINE = re.compile(rb"""^harness: ["']?([0-9a-f]{8})["']?\s*$""", re.MULTILINE)


def harness_in(transcript: Transcript) -> dict[str, Json]:
    """As plain data, which can be given stand-ins."""
    settings = under(transcript.harness_parts, "setting ")
    return {
        "system_prompt": transcript.system_prompt,
        "tools": list(map(asdict, transcript.tools)),
        "settings": {name: decoded(value) for name, value in settings.items()},
    }


@dataclass(frozen=True)
class TracedHarness:
    path: Path
    harness: Harness

    @classmethod
    def of(
        cls, data: dict[str, Json], project: Project, personal: tuple[str, ...] | None
    ) -> "TracedHarness | None":
        """`personal` holds the fields named by flags, and is None if nothing was replaced."""
        tools = [ToolDefinition(**tool) for tool in data["tools"]]
        harness = Harness(data["system_prompt"], tools, data["settings"])
        if not (parts := harness_parts(harness.system_prompt, tools, harness.settings, None)):
            return None
        if personal is not None:
            # A task must not share a file that was written when less was being replaced.
            config = project.config()
            hidden = {*personal, *config.personal, *config.redact.fields, *config.redact.patterns}
            parts["replaced"] = as_text(["people", *sorted(hidden)])
        return cls(project.harnesses_dir / f"{harness_id(parts)}.yaml", harness)

    def keep(self) -> None:
        if not self.path.exists():
            write_harness(self.path, self.harness)

    def task_keys(self) -> dict[str, Json]:
        """Those by which a task refers to it."""
        kept = read_harness(self.path).system_prompt if self.path.exists() else None
        own = self.harness.system_prompt
        values = _prompt_differences(kept, own) if kept and own and kept != own else {}
        return {"harness": self.path.stem} | ({"prompt_values": values} if values else {})


def _prompt_differences(kept: str, own: str) -> dict[str, str]:
    """With as few of the words around them as it takes to turn one prompt into the other."""
    old, new = (re.findall(r"\w(?:[\w@.:/+-]*\w)?|\W", prompt) for prompt in (kept, own))
    for context in (0, 2, 4, 8, 32):
        values = {
            "".join(old[group[0][1] : group[-1][2]]): "".join(new[group[0][3] : group[-1][4]])
            for group in SequenceMatcher(None, old, new).get_grouped_opcodes(context)
        }
        if fill_prompt(kept, values) == own:
            return values
    return {kept: own}


def _harness_named_in(task_path: Path) -> str | None:
    """Only a name that `promote` gave. The file may be too broken to parse."""
    found = _HARNESS_LINE.search(task_path.read_bytes()) if task_path.is_file() else None
    return found[1].decode() if found else None


def _remove_harness_if_unused(name: str, project: Project) -> None:
    """A task is often promoted again to hide more, and then its old prompt must not stay."""
    if not any(name.encode() in path.read_bytes() for path in files_in(project.tasks_dir)):
        for suffix in (".yaml", ".txt"):
            (project.harnesses_dir / f"{name}{suffix}").unlink(missing_ok=True)


@dataclass(frozen=True)
class PromoteOptions:
    name: str | None = None
    force: bool = False
    turn: int | None = None
    unchanged: bool = False
    expect: tuple[str, ...] = ()
    like: Transcript | None = None
    seed_from: tuple[Transcript | Path, ...] = ()
    values: tuple[str, ...] = ()
    ask: additions.Ask | None = None
    raw: bool = False
    personal: tuple[str, ...] = ()
    dry_run: bool = False


@dataclass
class Draft:
    project: Project
    task: Task
    source: str
    needs: list[str] = field(default_factory=list)
    """The paths of values that the seed lacks."""
    personal: list[str] = field(default_factory=list)
    """The fields that still look personal."""
    warnings: list[str] = field(default_factory=list)
    real_keys: dict[RecordId, str] = field(default_factory=dict)
    """By its stand-in, the key that flags name a record by."""
    harness: TracedHarness | None = None


@dataclass
class TaskBuilder:
    project: Project
    rules: Rules
    borrower: Borrower
    catalog: Catalog
    wishes: PromoteOptions
    _names: set[str] = field(default_factory=set)

    def draft(self, source: GradedTranscript, turn: int | None) -> Draft:
        """With no `turn`, the task starts with the transcript, or else where the mistake was."""
        notes: list[str] = []
        is_chosen = turn is not None
        while True:
            try:
                return self._draft(source, turn, is_chosen, notes)
            except LateStart as late:
                turn, what = late.mistake.turn, late.mistake.what
                if is_chosen:
                    raise AfterrunError(
                        f"no fixed agent could pass, since the task would start after the "
                        f"mistake: in turn {turn}, {what}. Start there with --turn {turn}."
                    ) from None
                notes = [f"the task starts at turn {turn}, where {what}: --turn chooses another"]

    def _draft(
        self, source: GradedTranscript, turn: int | None, is_chosen: bool, notes: list[str]
    ) -> Draft:
        transcript, wishes = source.transcript, self.wishes
        if wishes.like and wishes.like.id == transcript.id:
            raise AfterrunError("--like names the run that is being promoted. Name a good one.")
        cut = split_at(transcript, turn)
        gathered = self._gather(transcript, cut)
        reference = wishes.like and reference_from(wishes.like, cut, gathered)
        if cut.history:
            early = self._task(self._document(source, cut, gathered, reference, []))
            refuse_late_start(early, self.catalog, wishes.unchanged and not is_chosen)
        needs = additions.ask_for_missing(gathered, wishes.ask)
        document = self._document(source, cut, gathered, reference, notes)
        document = fill_redaction_marks(document, transcript, self.project)
        notes += refuse_unpassable(self._task(document), self.catalog)
        document["graders"] = entries_with_list_order(self._task(document), self.catalog)
        made = AnonymisedTask(document | {"harness": harness_in(transcript)})
        if not wishes.raw:
            made = anonymise_task(made.document, self.project, self.rules, wishes.personal)
        hidden = None if wishes.raw else wishes.personal
        harness = TracedHarness.of(made.document.pop("harness"), self.project, hidden)
        path = self._path(made.document["recorded"])
        task = Task.of(YamlFile(path, made.document), self.rules)
        draft = Draft(self.project, task, transcript.id, needs, made.suspects)
        draft.real_keys, draft.harness = made.real_keys, harness
        draft.warnings += notes + [
            f"--personal {name} replaced nothing, as the task has no such field: check its spelling"
            for name in made.unused
        ]
        if made.document != document:
            draft.warnings += _changed_answer_warnings(
                Task.of(YamlFile(path, document), self.rules), task
            )
        draft.warnings += additions.incomplete_record_warnings(gathered, needs)
        if left_out := len(gathered.left_out - {*gathered.seed}):
            draft.warnings.append(
                f"{left_out} linked records were left out, as a task borrows at most "
                f"{MAX_BORROWED_RECORDS} or {MAX_BORROWED_BYTES // 1024} KiB: add any it needs with --seed-from"
            )
        return draft

    def _task(self, document: dict[str, Json]) -> Task:
        """Return a task to try out, which has the real values and no name yet."""
        return Task.of(YamlFile(self.project.tasks_dir / "new.yaml", document), self.rules)

    def _gather(self, transcript: Transcript, cut: Split) -> SeedBuilder:
        setting = CallContext.of(transcript)
        seed = recover_seed(calls_in(cut.history), cut.calls, self.rules, setting)
        if cut.calls == transcript.tool_calls:  # a report is of the whole trace, and no more
            with suppress(Unknown):
                seed = with_reported(seed, reported_changes(transcript) or [])
        gathered = SeedBuilder(seed, self.rules, setting, cut.calls)
        for extra in self.wishes.seed_from:
            if isinstance(extra, Path):
                additions.add_file(gathered, extra)
            else:
                gathered.add_all(RecordSource(extra, self.rules).at_its_start, extra.id)
        self.borrower.extend(gathered, transcript)
        for text in self.wishes.values:
            additions.set_value(gathered, text)
        return gathered

    def _document(
        self,
        source: GradedTranscript,
        cut: Split,
        gathered: SeedBuilder,
        reference: Json,
        notes: list[str],
    ) -> dict[str, Json]:
        transcript, seed, setting = source.transcript, gathered.seed, gathered.setting
        partial: dict[str, list[str]] = {}
        for table, key in sorted(seed.partial):
            partial.setdefault(table, []).append(key)
        document: dict[str, Json] = {
            "format": yaml_files.FORMAT,
            "suite": "regression",
            "history": as_chat(cut.history),
            "input": cut.asked[0],
            "turns": cut.asked[1:],
            "context": setting.caller,
            "now": setting.now and setting.now.isoformat(timespec="seconds"),
            "graders": self._graders(source, seed, reference, notes),
            "reference": reference,
            "recorded": {},
            "seed": {table: rows for table, rows in seed.tables.items() if rows},
            "partial": partial,
            "borrowed": {name: paths for name, paths in gathered.sources.items() if paths},
            "recordings": list(map(_full_entry, gathered.recordings)),
        }
        if any(split_entry(entry)[0] == "valid_arguments" for entry in document["graders"]):
            document["tools"] = [
                {"name": tool.name, "parameters": tool.parameters} for tool in transcript.tools
            ]
        document = {k: v for k, v in document.items() if v or k in ("graders", "recorded")}
        recorded = {
            "transcript": transcript.id,
            "session": transcript.session_id,
            "model": transcript.model,
            "failed": [grade.grader for grade in source.grades if grade.verdict == "fail"],
            "causes": [Cause.of(transcript, g).id for g in source.grades if g.verdict == "fail"],
            "calls": _recorded_entries(document, cut.calls, self.rules, setting),
            "replies": cut.replies,
            "answer": transcript.final_message,
            "error": None if transcript.end_reason == "outage" else transcript.error,
        }
        # An empty answer is kept, since it may be the failure.
        kept = {k: v for k, v in recorded.items() if v or (k, v) == ("answer", "")}
        return document | {"recorded": kept}

    def _graders(
        self, source: GradedTranscript, seed: Seed, reference: Json, notes: list[str]
    ) -> list[Json]:
        transcript, wishes, rules = source.transcript, self.wishes, self.rules
        inherited = inherited_entries(self.project.config().live, source)
        graders, left_out = within_seed(inherited, seed, rules)
        notes += [
            f"the live grader of {path} was left out: the seed has no such record"
            for path in left_out
        ]
        calls = transcript.history_calls + transcript.tool_calls
        expected = expected_entries(
            wishes.unchanged, wishes.expect, seed, rules, calls, transcript.tools
        )
        for entry in expected + ([same_outcome_entry(reference, rules)] if reference else []):
            if not any(same(entry, present) for present in graders):
                graders.append(entry)
        return graders

    def _path(self, recorded: dict[str, Json]) -> Path:
        wishes, folder = self.wishes, self.project.tasks_dir
        # A name is taken wherever its file is, and whatever its suffix.
        existing = {path.stem: path for path in files_in(folder)}
        if wishes.name is None:
            failed, name = recorded.get("failed"), recorded["transcript"]
            short = name[:8] if re.fullmatch("[0-9a-f]{32}", name) else name[:60]
            stem = _slug(f"{failed[0][:50] if failed else 'task'}-{short}")
            taken = self._names if wishes.force else self._names | existing.keys()
            numbered = (f"{stem}-{n}" if n > 1 else stem for n in count(1))
            name = next(one for one in numbered if one not in taken)
            self._names.add(name)
            return existing.get(name, folder / f"{name}.yaml")
        name = wishes.name.removesuffix(".yaml")
        if not re.fullmatch(r"\w[\w.-]{0,150}", name):
            raise AfterrunError(
                f"{name!r} cannot be a task's file name. Use letters, digits and dashes, "
                f"as in --name {_slug(name)[:60] or 'my-task'}."
            )
        path = existing.get(name, folder / f"{name}.yaml")
        if path.exists() and not wishes.force:
            raise AfterrunError(
                f"{short_path(path)} exists. Choose another --name, or add --force."
            )
        return path


def _changed_answer_warnings(raw: Task, anonymised: Task) -> list[str]:
    """A rule may compare with a value, or compute from one, that now has a stand-in."""
    steps = zip(raw.recorded_calls, _answer_kinds(raw), _answer_kinds(anonymised), strict=True)
    return [
        f"with stand-ins, {call.name} answers differently: see whether its rule depends on a "
        "personal value, and name fewer fields or promote with --raw"
        for call, before, after in steps
        if before != after
    ][:1]


def _answer_kinds(task: Task) -> list[tuple[str, bool]]:
    """The source of each recorded call's answer, and whether it is a refusal."""
    with closing(replace(task, rules=replace(task.rules, code=None)).environment()) as environment:
        answers = [
            (c, environment.call(c.name, given_arguments(c.arguments))) for c in task.recorded_calls
        ]
    return [
        (answer.source, is_refusal(replace(call, result=answer.result, error=answer.error)))
        for call, answer in answers
    ]


def _slug(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text.lower()).strip("-")
