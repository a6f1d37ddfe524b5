"""Finds the tools that act on files, what each one does, and how it words its replies.

Each candidate operation is tried by replaying conversations with it. One is kept if it explains
what later calls showed, or if the tool's words suggest it and no call contradicts it.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from afterrun.model.transcript import ToolCall, ToolDefinition, reply_of
from afterrun.model.values import Json, as_text, leaves
from afterrun.replay.simulators.files import calls, hints
from afterrun.replay.simulators.files.hints import Candidate, Usage
from afterrun.replay.simulators.files.layouts import Shown, layouts_for
from afterrun.replay.simulators.files.listings import listing_in
from afterrun.replay.simulators.files.results import sizes_of
from afterrun.replay.simulators.files.roots import root_of
from afterrun.replay.simulators.files.settings import ACCEPTED, READING, Case, FileTool, Operation
from afterrun.replay.simulators.files.shell import propose_shell
from afterrun.replay.simulators.files.simulator import observe
from afterrun.replay.simulators.files.tree import Node, NotKnown, Tree
from afterrun.replay.simulators.files.wording import Sample, learn_template
from afterrun.replay.simulators.files.writing import possibilities
from afterrun.replay.simulators.records.gaps import Gap
from afterrun.replay.simulators.records.learning.evidence import Conversation

_MAX_TRIED = 12
"""How many conversations a candidate is tried on."""
_MAX_SAMPLES = 200
_HAS_AN_ID = re.compile(r"""\b(?:file_?|doc\w*_?)?id_?["']?:""", re.IGNORECASE)
_PERSONAL_FOLDERS = ("home", "Users", "tmp", "var", "private", "mnt", "users")


def propose(
    conversations: list[Conversation], tools: list[str], kept: dict[str, FileTool]
) -> dict[str, FileTool]:
    """Return settings for those of the tools that act on files."""
    runs = [[use.call for use in conversation.uses] for conversation in conversations]
    declared = {tool.name: tool for one in conversations for tool in one.tools}
    usages = [_usage(tool, runs, declared.get(tool)) for tool in tools]
    shells = {}
    for usage in (one for one in usages if one.calls):
        own = [[call for call in run if call.name == usage.tool] for run in runs]
        if shell := propose_shell([run for run in own if run], usage.description):
            shells[usage.tool] = FileTool(shell=shell)
    kept, usages = kept | shells, [one for one in usages if one.tool not in shells]
    if not kept and not any(_mentions_a_file(call) for one in usages for call in one.calls[:50]):
        return {}
    units = [_Unit(part) for usage in usages for part in hints.commands_of(usage)]
    learner = _Learner(runs, kept, units)
    learner.choose_operations()
    if not kept and not learner.has_evidence():
        return {}
    learner.settle_behaviour()
    learner.learn_wording()
    return learner.finished(shells)


def _usage(tool: str, runs: list[list[ToolCall]], declared: ToolDefinition | None) -> Usage:
    usage = Usage(tool, [call for run in runs for call in run if call.name == tool])
    if declared is not None:
        usage.description = declared.description or ""
        schema = declared.parameters if isinstance(declared.parameters, dict) else {}
        if isinstance(properties := schema.get("properties"), dict):
            usage.schema = {name: one for name, one in properties.items() if isinstance(one, dict)}
        usage.required = [str(name) for name in leaves(schema.get("required") or [])]
    return usage


def _mentions_a_file(call: ToolCall) -> bool:
    passed = list(leaves(call.arguments))
    if any(map(hints.has_suffix, passed)):
        return True
    is_about_a_folder = all(value in (".", "") or "/" in str(value) for value in passed[:1])
    shown = re.split(r"""[\s",]+""", as_text(call.result)[:500]) if is_about_a_folder else []
    return any(map(hints.has_suffix, shown))


@dataclass(eq=False)
class _Unit:
    """A tool or one of its commands, with the operation that it is taken to be so far."""

    usage: Usage
    operation: Operation | None = None
    candidates: list[Candidate] = field(default_factory=list)

    def has(self, call: ToolCall) -> bool:
        usage = self.usage
        command = call.named_arguments.get(usage.chosen_by or "") or ""
        return call.name == usage.tool and (usage.chosen_by is None or command == usage.command)


@dataclass
class _Score:
    """How often what calls showed agreed with what earlier calls had led to expect."""

    texts: int = 0
    paths: int = 0
    misses: int = 0

    @property
    def total(self) -> int:
        return 2 * self.texts + self.paths - 3 * self.misses


@dataclass
class _Step:
    call: ToolCall
    seen: calls.Seen
    tree: Tree
    """The tree after the call."""
    last: Tree
    """The tree after the conversation."""


class _Learner:
    def __init__(
        self, runs: list[list[ToolCall]], kept: dict[str, FileTool], units: list[_Unit]
    ) -> None:
        self._runs, self._kept = runs, kept
        for unit in units:
            unit.candidates = [
                Candidate(operation, one.support, one.agreement)
                for one in hints.candidates_for(unit.usage)
                for operation in self._laid_out(unit, one.operation)
            ]
        self._units = [unit for unit in units if unit.candidates]

    def _laid_out(self, unit: _Unit, operation: Operation) -> list[Operation]:
        """Return the operation with each layout that fits the tool's replies."""
        shown = self._shown(unit, operation, {})
        if operation.does not in READING:
            is_record = any(_HAS_AN_ID.search(as_text(one.reply)[:600]) for one in shown[:3])
            return [] if is_record and operation.does != "edit" else [operation]
        return self._layouts(unit, operation, shown)

    def _layouts(self, unit: _Unit, operation: Operation, shown: list[Shown]) -> list[Operation]:
        if operation.does == "read" and unit.usage.command:
            folders = [one for one in shown if calls.shows_a_folder(one.reply)]
            folders = [one for one in folders if not hints.has_suffix(one.request["path"])]
            if folders:
                lister = Operation(does="list", arguments={"path": operation.arguments["path"]})
                on_folder = next(layouts_for(unit.usage, lister, folders), None)
                operation = operation.model_copy(update={"on_folder": on_folder})
                shown = [one for one in shown if one not in folders]
        return list(layouts_for(unit.usage, operation, shown))

    def _shown(self, unit: _Unit, operation: Operation, trees: dict[int, Tree]) -> list[Shown]:
        """Return a unit's accepted calls. `trees` holds what is known around each, by its id."""
        shown: list[Shown] = []
        tools = {unit.usage.tool: _tool_of([(unit.usage, operation)])}
        for run in self._runs_with(unit, _MAX_SAMPLES):
            own = [call for call in run if unit.has(call)]
            blank = Tree(root_of(tools, own))
            for call in own[: _MAX_SAMPLES - len(shown)]:
                with suppress(Gap):
                    request = operation.request(unit.usage.arguments_of(call))
                    if calls.status_of(operation, request, call) == "ok":
                        shown.append(Shown(request, call.result, trees.get(id(call), blank)))
        return shown

    def _runs_with(self, unit: _Unit, limit: int) -> list[list[ToolCall]]:
        return [run for run in self._runs if any(map(unit.has, run))][:limit]

    def _tools(self) -> dict[str, FileTool]:
        chosen: dict[str, list[tuple[Usage, Operation]]] = {}
        for unit in self._units:
            if unit.operation is not None:
                chosen.setdefault(unit.usage.tool, []).append((unit.usage, unit.operation))
        return {tool: _tool_of(parts) for tool, parts in chosen.items()}

    def _replay(self, runs: list[list[ToolCall]], score: _Score) -> Iterator[_Step]:
        tools = self._kept | self._tools()
        skipped = [unit for unit in self._units if unit.operation is None]
        for run in runs:
            own = [c for c in run if c.name in tools and not any(u.has(c) for u in skipped)]
            tree, steps = Tree(root_of(tools, own)), []
            counted: set[tuple[str, str, str, str | None]] = set()
            for call in own:
                tree.facts = []
                seen = observe(tree, tools[call.name], call)
                for key, before, fact in tree.facts or ():
                    # A tool that repeats itself proves nothing.
                    if (one := (call.name, key, fact.kind, fact.text)) not in counted:
                        counted.add(one)
                        _count(score, before, fact)
                score.texts += seen.agrees is True and seen.case in ACCEPTED
                score.paths += seen.agrees is True and seen.case not in ACCEPTED
                score.misses += seen.agrees is False
                steps.append(_Step(call, seen, tree.snapshot(), tree))
            yield from steps

    def _score(self, unit: _Unit, operation: Operation | None) -> _Score:
        earlier, unit.operation, score = unit.operation, operation, _Score()
        for _ in self._replay(self._runs_with(unit, _MAX_TRIED), score):
            pass
        unit.operation = earlier
        return score

    def choose_operations(self) -> None:
        for unit in self._units:
            first = unit.candidates[0]
            readers = [one for one in unit.candidates if one.operation.does in READING]
            unit.operation = first.operation if first.support else _likeliest(unit, readers)
        called = [unit for unit in self._units if unit.usage.calls]
        # Readers come last, since they would get the blame for a writer that is taken wrongly.
        called.sort(key=lambda u: (bool(u.operation), u.operation and u.operation.does in READING))
        for _ in range(2):
            before = [unit.operation for unit in called]
            for unit in called:
                unit.operation = self._best(unit)
            if before == [unit.operation for unit in called]:
                break

    def _best(self, unit: _Unit) -> Operation | None:
        """Return the operation that explains the most, or None if there is no telling."""
        idle, passed = self._score(unit, None), []
        allowed = len(unit.usage.calls[:_MAX_TRIED]) // 10
        for one in unit.candidates:
            score = self._score(unit, one.operation)
            gain = score.total - idle.total
            is_consistent = score.misses - idle.misses <= allowed
            is_kept = is_consistent or gain > 0 if one.support else is_consistent and gain > 0
            is_kept &= _is_plausible(unit.usage, one, score.texts > idle.texts)
            # What a name says outweighs one more path that happens to agree.
            passed += [((gain + one.support, one.support, one.agreement), one)] if is_kept else []
        if not passed:
            return None
        rank, best = max(passed, key=lambda pair: pair[0])
        rivals = {one.operation.does for other, one in passed if other[:2] == rank[:2]}
        is_open = {"move", "copy"} <= rivals or (not best.support and {"write", "append"} <= rivals)
        return None if is_open and not self._writes_whole_files(unit, rivals) else best.operation

    def _writes_whole_files(self, unit: _Unit, rivals: set[Json]) -> bool:
        """Return whether a tool that only ever made new files says that it wrote them."""
        replies = " ".join(as_text(call.result)[:80] for call in unit.usage.calls[:5])
        return "write" in rivals and bool(re.search("(?i)wr[io]t|sav|stor|creat", replies))

    def has_evidence(self) -> bool:
        """Return whether any chosen tool was seen to work on something that is plainly a file."""
        return any(
            _mentions_a_file(call) and call.error is None
            for unit in self._units
            if unit.operation is not None
            for call in unit.usage.calls[:50]
        )

    def settle_behaviour(self) -> None:
        """Fill in the settings in which tools differ, by the calls or else by the description."""
        steps = list(self._replay(self._runs[:_MAX_SAMPLES], _Score()))
        for unit in self._units:
            if unit.operation is None:
                continue
            own = [step for step in steps if unit.has(step.call)]
            settled = hints.described_behaviour(unit.usage, unit.operation)
            if unit.operation.first_line is not None:
                settled.pop("first_line", None)
            if any(step.seen.case == "unread" for step in own):
                settled["must_read"] = True
            for name in dict.fromkeys(name for step in own for name in step.seen.undecided):
                telling = [s.call for s in own if name in s.seen.undecided][:_MAX_TRIED]
                runs = [run for run in self._runs if any(c is t for c in run for t in telling)]
                best = self._best_values(unit, name, runs)
                if len(best) == 1:
                    settled[name] = best[0]
                elif settled.get(name) not in best:
                    settled[name] = "first_or_all" if best == ["first", "all"] else None
            unit.operation = unit.operation.model_copy(update=settled)

    def _best_values(self, unit: _Unit, name: str, runs: list[list[ToolCall]]) -> list[Json]:
        operation, misses = unit.operation, {}
        assert operation
        for value in possibilities(operation, name):
            unit.operation, score = operation.model_copy(update={name: value}), _Score()
            for _ in self._replay(runs, score):
                pass
            misses[value] = score.misses
        unit.operation = operation
        return [value for value, count in misses.items() if count == min(misses.values())]

    def learn_wording(self) -> None:
        steps = list(self._replay(self._runs[:_MAX_SAMPLES], _Score()))
        for unit in self._units:
            if (operation := unit.operation) is None:
                continue
            own = [step for step in steps if unit.has(step.call)]
            if operation.does in ("list", "glob", "grep") or operation.on_folder:
                # Which of the entries are folders may only have come out later.
                shown = self._shown(unit, operation, {id(step.call): step.last for step in own})
                operation = next(iter(self._layouts(unit, operation, shown)), operation)
            replies, errors = _wording(operation, own)
            update = {"replies": operation.replies | replies, "errors": errors}
            unit.operation = operation.model_copy(update=update)

    def finished(self, shells: dict[str, FileTool]) -> dict[str, FileTool]:
        tools = self._tools() | shells
        everyone = self._kept | tools
        roots = Counter(
            root_of(everyone, [call for call in run if call.name in everyone])
            for run in self._runs[:_MAX_SAMPLES]
        )
        roots.pop(None, None)
        # A root that most conversations share keeps a file's key the same in all of them.
        for root, count in roots.most_common(1):
            parts = str(root).strip("/").split("/")
            is_shared = count > 1 and count * 2 > roots.total() and len(parts) <= 2
            is_named = any(tool.root for tool in everyone.values())
            if tools and is_shared and not is_named and parts[0] not in _PERSONAL_FOLDERS:
                next(iter(tools.values())).root = root
        return tools


def _tool_of(parts: list[tuple[Usage, Operation]]) -> FileTool:
    usage, operation = parts[0]
    if usage.chosen_by is None:
        return FileTool.model_construct(**dict(operation))
    commands = {one.command: operation for one, operation in parts}
    return FileTool.model_construct(chosen_by=usage.chosen_by, commands=commands)


def _likeliest(unit: _Unit, readers: list[Candidate]) -> Operation | None:
    """Return the reader to start from for a tool whose words suggest nothing."""
    passed = [value for call in unit.usage.calls for value in leaves(call.arguments)]
    order = ("read", "read_many") if any(map(hints.has_suffix, passed)) else ()
    is_terse = all(
        "\n" not in as_text(call.result).replace("\\n", "\n") for call in unit.usage.calls
    )
    for does in ("grep", "glob", "list", *(() if is_terse else order)):
        for one in readers:
            if one.operation.does == does and not (order and does == "list"):
                return one.operation
    return None


def _count(score: _Score, before: Node, fact: Node) -> None:
    if before.kind == "unseen":
        return
    if fact.text is not None and before.text is not None:
        score.texts += fact.text == before.text
        score.misses += fact.text != before.text
    elif fact.kind == before.kind or (
        "present" in (fact.kind, before.kind) and fact.exists and before.exists
    ):
        score.paths += 1
    else:
        score.misses += 1


def _is_plausible(usage: Usage, candidate: Candidate, explains_texts: bool) -> bool:
    """Return whether there is enough to go on. Taking a writer for a reader would hide effects."""
    does, results = candidate.operation.does, [call.result for call in usage.calls[:50]]
    if does == "edit":
        return explains_texts or candidate.agreement > 1
    if candidate.support or does not in READING:
        return True
    if does in ("read", "read_many") and explains_texts:
        return True
    if hints.names_something_else(usage):
        return False
    if does == "stat":
        return {result for result in results if type(result) is bool} == {True, False}
    if does in ("read", "read_many"):
        whole = [text for text in results if isinstance(text, str) and text.endswith("\n")]
        return len({text.partition("\n")[0][:12] for text in whole}) > 2
    listings = filter(None, (listing_in(result, does == "grep") for result in results))
    return any(sum(hints.has_suffix(e.name) for e in one.entries) > 1 for one in listings)


def _wording(operation: Operation, steps: list[_Step]) -> tuple[dict[Case, Json], dict[Case, Json]]:
    """Return the templates of a tool's replies and errors, besides those of what it reads."""
    samples: dict[tuple[bool, Case], list[Sample]] = {}
    for step in steps:
        case, call, values = step.seen.case, step.call, step.seen.values
        if case is None or (case in ACCEPTED and operation.does in READING - {"stat"}):
            continue
        private = [leaf for leaf in leaves(call.arguments) if isinstance(leaf, str)]
        with suppress(NotKnown, OSError):
            node = step.tree.node(step.tree.key(values["path"], ""))
            private.append(node.text or "")
            if operation.does == "stat" and case == "ok":
                case, values = (
                    "folder" if node.kind == "folder" else "ok",
                    values | sizes_of(node.text),
                )
        if operation.does == "write" and case in ("ok", "created"):
            case = "created" if re.search("(?i)creat", as_text(call.result)[:200]) else "ok"
        own = samples.setdefault((call.error is not None, case), [])
        own.append(Sample(reply_of(call), values, private))
    learned = {key: learn_template(own[:_MAX_SAMPLES]) for key, own in samples.items()}
    replies = {case: template for (is_error, case), template in learned.items() if not is_error}
    return replies, {case: template for (is_error, case), template in learned.items() if is_error}
