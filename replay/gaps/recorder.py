"""Closes a trial's gaps from a real backend, for `run --record`.

The backend never sees the trial's writes, so what it shows is the state at the task's start. That
is added to the task, and the trial goes on in an environment that is rebuilt from the new task.
"""

import logging
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from afterrun.collector.redaction import Redactor
from afterrun.errors import AfterrunError
from afterrun.model import naming
from afterrun.model.outcome import Outcome, may_be_same
from afterrun.model.tool_status import is_refusal, says_not_found
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json, one_line, pluralize, quoted, same
from afterrun.project.settings import Project, secret_key
from afterrun.project.yaml_files import short_path
from afterrun.replay.environment.recorded import recover_other_seeds
from afterrun.replay.gaps.backends import Backend
from afterrun.replay.gaps.task_edits import save_changes, with_keys
from afterrun.replay.promote.build import full_entry, short_entry
from afterrun.replay.promote.privacy import anonymise_task
from afterrun.replay.promote.seed import SeedBuilder
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.recordings import call_key, recover_seed
from afterrun.replay.simulators.records.rules import Rules, is_edited
from afterrun.replay.simulators.records.state import Seed
from afterrun.replay.simulators.registry import BUILT_IN, merge_seeds, settings_of
from afterrun.replay.tasks.task import Task

_SOURCE = "run --record"
_MAX_CALLS = 200
"""The most calls that one task sends to the backend in a run, as an agent may loop."""
_MAX_RESULT_CHARACTERS = 1_000_000

log = logging.getLogger(__name__)


def only_reads(call: ToolCall, rules: Rules) -> bool:
    """Return whether a call is shown to change nothing, and to be the same for every user."""
    rule = rules[call.name]
    if rule.simulator in BUILT_IN:
        settings = settings_of(rule.simulator, rules)[call.name]
        return BUILT_IN[rule.simulator].only_reads(settings, call)
    if rules.translator.applies_to(call):
        parts = rules.plain([call])
        return all(part.name in rules.tools and only_reads(part, rules) for part in parts)
    if rule.is_claimed or rule.is_empty or rules.may_write(call) or naming.is_handoff(call):
        return False
    if rule.marks or rule.per_user or rules.table(rule.table).per_user:
        return False
    # A learned rule shows that no record changed, but `claim_next_job` may act where traces end.
    name = call.name.rpartition(".")[2]
    is_neutral = not rule.touches and not naming.has_verb(name)
    return is_edited(rule) or is_neutral or naming.suggests_read_only(name)


class _NotAdded(Exception):
    """The backend's answer is not fit to keep."""


@dataclass
class Recorder:
    """Asks the backend on behalf of all trials of a run, and saves each task as it grows."""

    project: Project
    backend: Backend
    on_change: Callable[[Task], None]
    raw: bool = False
    _tasks: dict[str, Task] = field(default_factory=dict)
    """The latest version of each task that has grown."""
    _asked: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """By task and call, why the answer was not added, or None if it was."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def __call__(self, task: Task, call: ToolCall) -> Task | str:
        """Return a version of the task that holds the call's answer, or why there is none."""
        if not only_reads(call, task.rules):
            return f"--record did not ask the backend, as this call of {call.name} may write."
        with self._lock:
            if _is_answered(task := self._tasks.get(task.id, task), call):
                return task
            asked, key = self._asked.setdefault(task.id, {}), call_key(call.name, call.arguments)
            if len(asked) >= _MAX_CALLS and key not in asked:
                return f"--record asks the backend at most {_MAX_CALLS} times for one task."
            if key not in asked:
                asked[key] = self._record(task, call)
            return asked[key] or self._tasks[task.id]

    def report(self) -> None:
        for name, task in self._tasks.items():
            count = sum(reason is None for reason in self._asked[name].values())
            path = short_path(task.file.path)
            log.warning("%s got %s from the backend", path, pluralize(count, "answer"))

    def _record(self, task: Task, call: ToolCall) -> str | None:
        try:
            self._refuse_stand_ins(task, call)
            grown = self._grown(task, self.backend(call))
            save_changes(task, grown)
        except (_NotAdded, AfterrunError, OSError) as problem:
            return f"--record added nothing, since {str(problem).rstrip('.')}."
        self._tasks[task.id] = grown
        self.on_change(grown)
        return None

    def _grown(self, task: Task, forms: list[ToolCall]) -> Task:
        """Return the task with what the call showed, and with a recording where that is needed."""
        real = next((form for form in forms if any(_shown_by(form, task).values())), forms[0])
        _check_answer(real)
        real.result = Redactor(self.project.config().redact, secret_key(self.project)).value(
            real.result
        )
        context = CallContext(task.spec.context, task.spec.now)
        entries = [short_entry(real, task.rules, context), full_entry(real)]
        added = self._anonymised(task, _shown_by(real, task) | {"recordings": entries})
        grown, is_consistent = _with_seeds(task, added)
        _refuse_own_writes(task, grown)
        short, full = (entry | {"arguments": real.arguments} for entry in added["recordings"])
        # A whole result would contradict a seed that holds another version of one of its records.
        for more in [[], *([[short]] * ("found" in short)), *([[full]] * is_consistent)]:
            recordings = [*(task.file.data.get("recordings") or []), *more]
            candidate = with_keys(grown, {"recordings": recordings})
            if _is_answered(candidate, real):
                return candidate
        raise _NotAdded("the backend's answer does not agree with the task's seed")

    def _refuse_stand_ins(self, task: Task, call: ToolCall) -> None:
        """Raise if the call may hold a stand-in, which looks as personal as what it replaced."""
        probe = task.file.data | {"recordings": [{"tool": call.name, "arguments": call.arguments}]}
        if self._anonymised(task, probe)["recordings"][0]["arguments"] != call.arguments:
            raise _NotAdded(
                "the call holds a personal value, and the backend does not know the task's "
                "stand-ins. If the task was promoted with --raw, add --raw here too"
            )

    def _anonymised(self, task: Task, parts: dict[str, Json]) -> dict[str, Json]:
        if self.raw:
            return parts
        harness: Json = {"system_prompt": None, "tools": []}
        document: dict[str, Json] = {"recorded": {}} | {k: v for k, v in parts.items() if v}
        document |= {"graders": [], "harness": harness}
        return anonymise_task(document, self.project, task.rules, ()).document


def _is_answered(task: Task, call: ToolCall) -> bool:
    """Return whether a task answers a call at its start, with no guess."""
    with closing(task.environment(may_run=False)) as environment:
        answer = environment.call(call.name, call.arguments)
    return answer.source == "recorded" or (answer.source != "gap" and not answer.estimated)


def _check_answer(real: ToolCall) -> None:
    reply = quoted(real.error or real.result, 200)
    if len(quoted(real.result, _MAX_RESULT_CHARACTERS + 1)) > _MAX_RESULT_CHARACTERS:
        raise _NotAdded(f"the answer has over {_MAX_RESULT_CHARACTERS:,} characters")
    # Any other error may be an outage, which must not become the tool's answer for good.
    if is_refusal(real) and not says_not_found(real):
        raise _NotAdded(f"the backend gave the error {one_line(reply)}")


def _shown_by(call: ToolCall, task: Task) -> dict[str, Json]:
    """Return the state that one call shows, under the keys of a task file."""
    context = CallContext(task.spec.context, task.spec.now)
    seed = recover_seed([], [call], task.rules, context)
    return _as_keys(seed) | {"seeds": recover_other_seeds([], [call], task.rules, context)}


def _as_keys(seed: Seed) -> dict[str, Json]:
    return {"seed": seed.tables, "partial": seed.partial_keys}


def _as_seed(tables: Json, partial: Json) -> Seed:
    in_part = {(table, key) for table, keys in (partial or {}).items() for key in keys}
    return Seed({table: dict(rows) for table, rows in (tables or {}).items()}, in_part)


def _with_seeds(task: Task, added: dict[str, Json]) -> tuple[Task, bool]:
    """Return the task with more state, and whether none of that differs from what it held."""
    spec, new = task.spec, _as_seed(added.get("seed"), added.get("partial"))
    builder = SeedBuilder(_as_seed(spec.seed, spec.partial), task.rules, CallContext(), [])
    builder.borrowed = {source: list(paths) for source, paths in spec.borrowed.items()}
    builder.add_all(new, _SOURCE)
    held = builder.seed.tables
    is_consistent = all(
        same(value, held[table][key].get(name, value))
        for table, key in new
        for name, value in new.tables[table][key].items()
    )
    seeds = merge_seeds(spec.seeds, added.get("seeds", {}))
    keys = _as_keys(builder.seed) | {"seeds": seeds, "borrowed": builder.borrowed}
    return with_keys(task, keys), is_consistent


def _refuse_own_writes(task: Task, grown: Task) -> None:
    """Raise if the backend shows what the recorded agent wrote, which is no part of the seed."""
    recorded = _outcome_after(task, task.recorded_calls)
    start = _outcome_after(grown, [])._seed
    for (table, key), effect in recorded._effects.items():
        old, new = (seed.get(table, {}).get(key) or {} for seed in (recorded._seed, start))
        written = {name for touch in effect.touches for name in touch.fields}
        after = effect.after or {}
        if any(
            name in after and may_be_same(after[name], new[name])
            for name in written & new.keys() - old.keys()
        ):
            raise _NotAdded(
                f"the backend shows {table}.{key} as the recorded agent left it, not as it was "
                "before. Name a backend that holds the earlier data"
            )


def _outcome_after(task: Task, calls: list[ToolCall]) -> Outcome:
    with closing(task.environment(may_run=False)) as environment:
        for call in calls:
            environment.call(call.name, call.named_arguments)
        return environment.outcome
