"""Puts a task together from a transcript. It checks all that can be wrong, and writes nothing."""

import re
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from afterrun.errors import AfterrunError, Unknown
from afterrun.graders.catalog import Catalog
from afterrun.graders.grader import split_entry
from afterrun.model.causes import Cause
from afterrun.model.grading import GradedTranscript
from afterrun.model.outcome import RecordId
from afterrun.model.tool_status import is_refusal
from afterrun.model.transcript import Transcript, calls_in
from afterrun.model.values import Json, same
from afterrun.project import yaml_files
from afterrun.project.settings import Project
from afterrun.project.yaml_files import YamlFile, short_path
from afterrun.replay.environment.live import with_reported
from afterrun.replay.environment.reported import reported_changes
from afterrun.replay.promote import additions
from afterrun.replay.promote.anonymising import Anonymised, anonymise
from afterrun.replay.promote.borrowing import MOST_BYTES, MOST_RECORDS, Borrower
from afterrun.replay.promote.expectations import expected_entries, within_seed
from afterrun.replay.promote.gathered import Gathered
from afterrun.replay.promote.good_run import reference_from, same_outcome_entry
from afterrun.replay.promote.harnesses import TracedHarness, harness_in
from afterrun.replay.promote.inherited import inherited_entries
from afterrun.replay.promote.lenders import Lender
from afterrun.replay.promote.passable import (
    StartsLate,
    refuse_late_start,
    refuse_unpassable,
    with_order_settled,
)
from afterrun.replay.promote.redacted import without_marks
from afterrun.replay.promote.slimming import in_full, slim_calls
from afterrun.replay.promote.turns import Cut, cut_at
from afterrun.replay.simulators.records.rules import Rules
from afterrun.replay.simulators.records.scope import Setting, given
from afterrun.replay.simulators.records.seed import recover_seed
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.tasks.chat import as_chat
from afterrun.replay.tasks.task import Task, files_in


@dataclass(frozen=True)
class Wishes:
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
class Drafter:
    project: Project
    rules: Rules
    borrower: Borrower
    catalog: Catalog
    wishes: Wishes
    _names: set[str] = field(default_factory=set)

    def draft(self, source: GradedTranscript, turn: int | None) -> Draft:
        """With no `turn`, the task starts with the transcript, or else where the mistake was."""
        notes: list[str] = []
        is_chosen = turn is not None
        while True:
            try:
                return self._draft(source, turn, is_chosen, notes)
            except StartsLate as late:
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
        cut = cut_at(transcript, turn)
        gathered = self._gather(transcript, cut)
        reference = wishes.like and reference_from(wishes.like, cut, gathered)
        if cut.history:
            early = self._task(self._document(source, cut, gathered, reference, []))
            refuse_late_start(early, self.catalog, wishes.unchanged and not is_chosen)
        needs = additions.ask_for_needs(gathered, wishes.ask)
        document = self._document(source, cut, gathered, reference, notes)
        document = without_marks(document, transcript, self.project)
        notes += refuse_unpassable(self._task(document), self.catalog)
        document["graders"] = with_order_settled(self._task(document), self.catalog)
        made = Anonymised(document | {"harness": harness_in(transcript)})
        if not wishes.raw:
            made = anonymise(made.document, self.project, self.rules, wishes.personal)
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
            draft.warnings += _if_changed(Task.of(YamlFile(path, document), self.rules), task)
        draft.warnings += additions.incomplete(gathered, needs)
        if left_out := len(gathered.left_out - {*gathered.seed}):
            draft.warnings.append(
                f"{left_out} linked records were left out, as a task borrows at most "
                f"{MOST_RECORDS} or {MOST_BYTES // 1024} KiB: add any it needs with --seed-from"
            )
        return draft

    def _task(self, document: dict[str, Json]) -> Task:
        """Return a task to try out, which has the real values and no name yet."""
        return Task.of(YamlFile(self.project.tasks_dir / "new.yaml", document), self.rules)

    def _gather(self, transcript: Transcript, cut: Cut) -> Gathered:
        setting = Setting.of(transcript)
        seed = recover_seed(calls_in(cut.history), cut.calls, self.rules, setting)
        if cut.calls == transcript.tool_calls:  # a report is of the whole trace, and no more
            with suppress(Unknown):
                seed = with_reported(seed, reported_changes(transcript) or [])
        gathered = Gathered(seed, self.rules, setting, cut.calls)
        for extra in self.wishes.seed_from:
            if isinstance(extra, Path):
                additions.add_file(gathered, extra)
            else:
                gathered.add_all(Lender(extra, self.rules).at_its_start, extra.id)
        self.borrower.extend(gathered, transcript)
        for text in self.wishes.values:
            additions.set_value(gathered, text)
        return gathered

    def _document(
        self,
        source: GradedTranscript,
        cut: Cut,
        gathered: Gathered,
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
            "context": setting.context,
            "now": setting.now and setting.now.isoformat(timespec="seconds"),
            "graders": self._graders(source, seed, reference, notes),
            "reference": reference,
            "recorded": {},
            "seed": {table: rows for table, rows in seed.tables.items() if rows},
            "partial": partial,
            "borrowed": {name: paths for name, paths in gathered.sources.items() if paths},
            "recordings": list(map(in_full, gathered.recordings)),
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
            "calls": slim_calls(document, cut.calls, self.rules, setting),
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


def _if_changed(raw: Task, anonymised: Task) -> list[str]:
    """A rule may compare with a value, or compute from one, that now has a stand-in."""
    steps = zip(raw.recorded_calls, _answers(raw), _answers(anonymised), strict=True)
    return [
        f"with stand-ins, {call.name} answers differently: see whether its rule depends on a "
        "personal value, and name fewer fields or promote with --raw"
        for call, before, after in steps
        if before != after
    ][:1]


def _answers(task: Task) -> list[tuple[str, bool]]:
    """The source of each recorded call's answer, and whether it is a refusal."""
    with closing(replace(task, rules=replace(task.rules, code=None)).environment()) as environment:
        answers = [(c, environment.call(c.name, given(c.arguments))) for c in task.recorded_calls]
    return [
        (answer.source, is_refusal(replace(call, result=answer.result, error=answer.error)))
        for call, answer in answers
    ]


def _slug(text: str) -> str:
    return re.sub(r"[\W_]+", "-", text.lower()).strip("-")
