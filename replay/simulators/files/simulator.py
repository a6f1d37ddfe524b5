"""The files simulator: file tools and a shell, acting on one partly known tree."""

from contextlib import suppress
from dataclasses import replace

from afterrun.model.outcome import Outcome
from afterrun.model.transcript import ToolCall
from afterrun.model.values import Json
from afterrun.replay.simulators.files import calls
from afterrun.replay.simulators.files.changes import Journal, outcome_of
from afterrun.replay.simulators.files.results import answer_for
from afterrun.replay.simulators.files.roots import root_of
from afterrun.replay.simulators.files.seed import gap_for, restarted, seed_of, tree_of
from afterrun.replay.simulators.files.settings import READING, FileTool, Operation, Request
from afterrun.replay.simulators.files.shell import Shell
from afterrun.replay.simulators.files.tree import NotKnown, Tree
from afterrun.replay.simulators.protocol import Answer, Call, CallContext
from afterrun.replay.simulators.records.gaps import Gap

_MAX_TREES = 12


class FileSimulator:
    """Answers file tools from a tree.

    If a call's effect depends on something about the tool that no trace showed, each possibility
    gets a tree of its own. The first gives the answers, and the outcome is what they agree on.
    """

    def __init__(self, settings: dict[str, FileTool]) -> None:
        self.tools = frozenset(settings)
        self._settings = settings
        self._operations = [one for t in settings.values() for one in (t, *t.commands.values())]

    def recover_seed(
        self, history: list[ToolCall], calls: list[ToolCall], context: CallContext
    ) -> Json:
        tree = Tree(root_of(self._settings, history + calls))
        for call in history:
            self._learn_from(tree, call)
        tree = restarted(tree)
        cwd = tree.cwd
        for call in calls:
            self._learn_from(tree, call)
        return seed_of(replace(tree, cwd=cwd))

    def start(self, seed: Json, context: CallContext) -> None:
        self._trees = [tree_of(seed)]
        self._trees[0].root = self._trees[0].root or root_of(self._settings, [])
        self._journal, self._may_run = Journal(), context.may_run
        self._read: set[str] = set()

    def call(self, call: Call) -> Answer:
        steps = [(tree, *step) for tree in self._trees for step in self._answers(tree, call)]
        self._advance(call, [(before, after) for before, after, _ in steps])
        first, *others = (answer for *_, answer in steps)
        if first.source != "gap" and any(other != first for other in others):
            return replace(first, estimated=[""])
        return first

    def observe(self, call: Call) -> None:
        steps = [(tree, tree.snapshot()) for tree in self._trees]
        for _, after in steps:
            observe(after, self._settings[call.name], call, self._may_run)
        self._advance(call, steps)

    def notice(self, event: Call | str) -> None:
        pass

    def outcome(self) -> Outcome:
        return outcome_of(self._trees, self._journal)

    def state_beside_outcome(self) -> object:
        """Return the working folder, empty folders and scratch files, which answers depend on."""
        tree = self._trees[0]
        return tree.cwd, {
            key: (now.kind, now.text)
            for key in tree.written
            for start, now in [(tree.at_start(key), tree.node(key))]
            if key.startswith("/tmp/") or (start.kind == "folder") != (now.kind == "folder")
        }

    def close(self) -> None:
        pass

    def _learn_from(self, tree: Tree, call: ToolCall) -> None:
        if (tool := self._settings[call.name]).shell is not None:
            Shell(tool.shell).presuming_no_writes(tree, call).observe(tree, call)
        else:
            observe(tree, tool, call)

    def _answers(self, tree: Tree, call: Call) -> list[tuple[Tree, Answer]]:
        tool, tree = self._settings[call.name], tree.snapshot()
        request: Request | None = None
        was_lost = tree.lost
        try:
            if tool.shell is not None:
                return [(tree, Shell(tool.shell, self._may_run).call(tree, call))]
            operation, request = tool.operation(call.named_arguments)
            operation = calls.for_path(tree, operation, request)
            found = calls.perform(tree, operation, request, self._read)
            return [
                (after, answer_for(operation, result, self._operations)) for after, result in found
            ]
        except (Gap, NotKnown) as problem:
            gap = problem if isinstance(problem, Gap) else gap_for(problem)
            if was_lost and isinstance(problem, NotKnown):
                gap = Gap(f"an earlier call may have changed the answer, since {was_lost}")
        if tool.shell is None and may_write(tool, call):  # a shell sees to that itself
            self._journal.gap = self._journal.gap or gap.headline(call)
            calls.give_up(tree, request, gap.headline(call))
        message = gap.message(call, []).replace("\nThe task has no recording of this tool.", "")
        return [(tree, Answer(error=message, source="gap"))]

    def _advance(self, call: Call, steps: list[tuple[Tree, Tree]]) -> None:
        tool = self._settings[call.name]
        if may_write(tool, call):
            self._journal.note(call, steps)
        self._trees = []
        for _, tree in steps:
            if tree not in self._trees:
                self._trees.append(tree)
        if len(self._trees) > _MAX_TREES:
            del self._trees[1:]
            self._trees[0].lose_track("too many calls did what their tools were never seen to do")
        with suppress(Gap, NotKnown, OSError):
            operation, request = tool.operation(call.named_arguments)
            is_new = steps[0][0].written != steps[0][1].written
            if operation.does in ("read", "read_many") or is_new:
                paths = request.get("paths") or [request.get("path", ".")]
                self._read |= {self._trees[0].key(path, "") for path in paths}


def observe(tree: Tree, tool: FileTool, call: ToolCall, may_run: bool = False) -> calls.Seen:
    """Learn from a real call of any tool, and apply its effect to the tree."""
    if tool.shell is not None:
        Shell(tool.shell, may_run).observe(tree, call)
        return calls.Seen(None)
    try:
        operation, request = tool.operation(call.named_arguments)
    except Gap as gap:
        if may_write(tool, call) and calls.status_of(Operation(), {}, call) != "refused":
            tree.lose_track(gap.headline(call).removeprefix("no answer for "))
        return calls.Seen(None)
    return calls.observe(tree, operation, request, call)


def may_write(tool: FileTool, call: ToolCall) -> bool:
    if tool.shell is not None:
        return Shell(tool.shell).may_write(call)
    if tool.chosen_by is None:
        return tool.does not in READING
    command = call.named_arguments.get(tool.chosen_by) or ""
    if isinstance(command, str) and command in tool.commands:
        return tool.commands[command].does not in READING
    return any(one.does not in ("grep", "glob") for one in tool.commands.values())


def only_reads(tool: FileTool, call: ToolCall) -> bool:
    """Return whether a call is certain to change nothing. An unknown argument might."""
    try:
        return tool.operation(call.named_arguments)[0].does in READING
    except Gap:
        return False
