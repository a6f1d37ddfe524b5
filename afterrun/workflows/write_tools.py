"""Runs `afterrun tools write`, and the same loop for a coding agent over MCP.

The tools' conversations are split in three. The writer is shown the first part, and is told of its
misses on the first and the second. The third only decides whether the simulator is kept.
"""

import asyncio
import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from afterrun.client import connect
from afterrun.errors import AfterrunError, suggest
from afterrun.graders.judging.judge import judge_endpoint
from afterrun.llm import Client, ModelError, truncated_by, with_retries
from afterrun.model.transcript import ToolDefinition, Transcript, calls_in
from afterrun.model.values import Json, dump_json, pluralize
from afterrun.project.settings import Project
from afterrun.replay.environment.recorded import recover_other_seeds
from afterrun.replay.gaps.brief import INSTRUCTIONS, describe_job, feedback
from afterrun.replay.gaps.scoring import MAX_CALLS, Example, Job, Score, score_in_sandbox
from afterrun.replay.gaps.task_edits import save_changes, with_keys
from afterrun.replay.gaps.written_code import WrittenSimulator
from afterrun.replay.simulators.protocol import RECORDS_SIMULATOR, CallContext
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.results import mark_statuses
from afterrun.replay.simulators.registry import BUILT_IN, load_rules, tools_in_code
from afterrun.replay.tasks.task import files_in, find_tasks

_PARTS = 3
_MAX_CONVERSATIONS = 60
_MIN_ANSWERED = 0.5
_REPLY_SECONDS = 600
_CODE_BLOCK = re.compile(r"^```[\w ]*\n(.*?)^```", re.DOTALL | re.MULTILINE)


@dataclass
class Written:
    """What came of writing a simulator, which `tools write --format json` prints."""

    tools: list[str]
    kept: bool = False
    reason: str | None = None
    """Why it was not kept."""
    calls: int = 0
    """How many calls it was last tested on. For a kept one, the writer saw none of them."""
    answered: int = 0
    wrong: int = 0
    rounds: int = 0
    simulator: str | None = None
    seeded_tasks: list[str] = field(default_factory=list)


class SimulatorWriter:
    """Tests simulators for some tools against the project's stored calls, and keeps a right one."""

    def __init__(self, project: Project, wanted: Sequence[str], service: str | None) -> None:
        """With no `wanted` tools, it takes those that are not understood."""
        self._project, self._rules = project, load_rules(project.rules_path)
        self._path = project.rules_path.with_suffix(".py")
        with connect(project) as api:
            transcripts = api.evidence(service)
        conversations = _distinct_conversations(transcripts)
        mark_statuses([one.calls for one in conversations], self._rules)
        self.tools = self._chosen(wanted, conversations)
        declared = {tool.name: tool for one in transcripts for tool in one.tools}
        self._definitions = [declared.get(name, ToolDefinition(name)) for name in self.tools]
        self._shown, self._tested, self._held_out = _split(conversations, self.tools)
        self._taken_tables = {
            rule.table
            for name, rule in self._rules.tools.items()
            if rule.table and self._rules.real_tool(name) not in self.tools
        } | ({"files"} & {*self._rules.claimed.values()})

    def job(self) -> dict[str, Json]:
        return describe_job(self._definitions, self._shown, self._taken_tables)

    def test(self, source: str) -> Score:
        """Score code on the conversations whose misses the writer may be told."""
        try:
            written = self._read(source)
        except AfterrunError as fault:
            return Score(wrong=1, misses=[str(fault)])
        return self._score(written, self._tested + self._shown)

    def keep(self, source: str) -> Written:
        """Add code to evals/tools.py if it passes `test`, and is right on the held-out part."""
        score = self.test(source)
        if not (reason := shortfall(score)):
            written = self._read(source)
            score = self._score(written, self._held_out)
            # Its misses here are not told, or the next try would have seen these too.
            if reason := shortfall(replace(score, misses=[], gaps=[])):
                reason = f"on the conversations that were held out, {reason}"
        result = Written(self.tools, not reason, reason, score.calls, score.answered, score.wrong)
        if result.kept:
            self._path.parent.mkdir(exist_ok=True)
            self._path.write_text(written.added_to(self._existing()), "utf-8", newline="\n")
            result.simulator, result.seeded_tasks = written.name, self._seed_tasks(written.name)
        return result

    def _chosen(self, wanted: Sequence[str], conversations: list[Conversation]) -> list[str]:
        calls = [use.call for one in conversations for use in one.uses]
        called = {call.name for call in calls}
        in_code = tools_in_code(self._rules, called)
        for tool in wanted:
            if tool not in called:
                raise AfterrunError(f"no stored transcript calls {tool}. {suggest(tool, called)}")
            if tool in in_code:
                raise AfterrunError(f"evals/tools.py already answers {tool}. Take it out first.")
        if not wanted and not self._rules.tools:
            raise AfterrunError("no rules were learned yet. Run `afterrun tools learn` first.")
        unknown = {c.name for c in calls if not self._rules.understands(c)} - in_code
        unknown = {tool for tool in unknown if not self._rules[tool].real}
        if not (wanted or unknown):
            raise AfterrunError(
                "every tool is understood. Name the tools to write a simulator for."
            )
        return sorted(set(wanted or unknown))

    def _existing(self) -> str:
        return self._path.read_text("utf-8-sig") if self._path.exists() else ""

    def _read(self, source: str) -> WrittenSimulator:
        written = WrittenSimulator.read(source, self._existing())
        if written.tools != set(self.tools):
            raise AfterrunError(f"the class must claim exactly these tools: {self.tools}.")
        if written.name in (RECORDS_SIMULATOR, *BUILT_IN, *self._rules.claimed.values()):
            raise AfterrunError(f"another simulator is called {written.name}. Rename the class.")
        return written

    def _score(self, written: WrittenSimulator, examples: list[Example]) -> Score:
        score = score_in_sandbox(self._project, Job(written.source, written.class_name, examples))
        for table in sorted(score.tables & self._taken_tables):
            score.miss(f"another simulator has the table {table}. Rename yours")
        return score

    def _seed_tasks(self, simulator: str) -> list[str]:
        """Give a seed to each task that recorded the tools, as it was made without one."""
        seeded = []
        for task in find_tasks(self._project, []) if files_in(self._project.tasks_dir) else ():
            own = [call for call in task.recorded_calls if call.name in self.tools]
            context = CallContext(task.spec.context, task.spec.now)
            seeds = recover_other_seeds(calls_in(task.history), own, task.rules, context)
            if simulator in seeds.keys() - task.spec.seeds.keys():
                grown = with_keys(task, {"seeds": task.spec.seeds | {simulator: seeds[simulator]}})
                save_changes(task, grown)
                seeded.append(task.id)
        return seeded


def shortfall(score: Score) -> str | None:
    """Return why a simulator with this score is not good enough, or None if it is."""
    if score.wrong:
        first = f". The first: {score.misses[0]}" if score.misses else ""
        return f"it had {pluralize(score.wrong, 'fault')}{first}"
    if score.answered < _MIN_ANSWERED * score.calls:
        return f"it answered only {score.answered} of {score.calls} calls"
    if not score.predicted:
        return "it answered no call from the earlier calls alone, so it may only repeat recordings"
    return None


def _distinct_conversations(transcripts: list[Transcript]) -> list[Conversation]:
    """Return each session's longest conversation, without copies, in an order that stays put."""
    by_length = sorted(map(Conversation.of, transcripts), key=lambda one: len(one.calls))
    longest = {one.session or id(one): one for one in by_length}.values()
    by_calls = {
        dump_json([[c.name, c.arguments, c.result] for c in one.calls]): one for one in longest
    }
    order = sorted(
        by_calls, key=lambda text: hashlib.sha256(text.encode(errors="replace")).digest()
    )
    return [by_calls[text] for text in order]


def _split(conversations: list[Conversation], tools: list[str]) -> list[list[Example]]:
    """Split the tools' calls into parts that each hold every tool."""
    examples = [
        Example(calls[:MAX_CALLS], one.context)
        for one in conversations
        if (calls := [use.call for use in one.uses if use.call.name in tools])
    ]
    parts: list[list[Example]] = [[] for _ in range(_PARTS)]

    def calling(tool: str, among: list[Example]) -> list[Example]:
        return [one for one in among if any(call.name == tool for call in one.calls)]

    counts = Counter({tool: len(calling(tool, examples)) for tool in tools})
    for tool, count in reversed(counts.most_common()):
        for example in calling(tool, examples)[: max(_MAX_CONVERSATIONS // len(tools), _PARTS)]:
            examples = [one for one in examples if one is not example]
            min(parts, key=lambda part: (len(calling(tool, part)), len(part))).append(example)
        if not (calling(tool, parts[0]) and calling(tool, parts[-1])) or count < _PARTS:
            raise AfterrunError(
                f"{tool} is called in only {pluralize(count, 'different conversation')}, too few "
                "to write a simulator from some and test it on others. Collect more, or name "
                "only the other tools."
            )
    return parts


def write_simulator(
    project: Project,
    writer: SimulatorWriter,
    model: str | None,
    rounds: int,
    progress: Callable[[int, int], None],
) -> Written:
    """Ask a model for a simulator, tell it of its misses, and keep the first that has none."""
    settings = project.config().judges
    if not (model := model or settings.model):
        raise AfterrunError(
            "no model is set. Pass --model, or add `judges: {model: NAME}` to afterrun.yaml."
        )
    endpoint = replace(judge_endpoint(model, settings), role="the simulator's writer")

    async def converse() -> Written:
        from pydantic_ai.messages import ModelRequest, SystemPromptPart, UserPromptPart

        async with endpoint.opened() as client:
            job = UserPromptPart(dump_json(writer.job()))
            messages: list[Json] = [ModelRequest([SystemPromptPart(INSTRUCTIONS), job])]
            for number in range(1, rounds + 1):
                progress(number - 1, rounds)
                source = await _ask_for_code(client, messages)
                score = writer.test(source)
                if not (reason := shortfall(score)) or number == rounds:
                    break
                told = f"Correct the code, since {reason}\n{dump_json(feedback(score))}"
                messages.append(ModelRequest([UserPromptPart(told)]))
        return replace(writer.keep(source), rounds=number)

    try:
        return asyncio.run(converse())
    except ModelError as problem:
        raise AfterrunError(f"nothing was written, since {problem}.") from None


async def _ask_for_code(client: Client, messages: list[Json]) -> str:
    from pydantic_ai.models import ModelRequestParameters

    settings = {"max_tokens": 16_000}
    reply = await with_retries(
        lambda: client.request(messages, ModelRequestParameters(), settings, _REPLY_SECONDS)
    )
    if cause := truncated_by(reply):
        raise ModelError(f"the model's reply was cut by {cause}. Name fewer tools")
    messages.append(reply)
    return max(_CODE_BLOCK.findall(reply.text or ""), key=len, default=reply.text or "")
