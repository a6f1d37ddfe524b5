"""`tools check`: the rules against recorded conversations that they were not learned from."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json
from afterrun.replay.environment import Answer, Environment
from afterrun.replay.fidelity import differences, fidelity, is_equal
from afterrun.replay.learning.evidence import Conversation
from afterrun.replay.learning.learn import learn
from afterrun.replay.rules import Rule, Rules
from afterrun.replay.rules_file import edited_part
from afterrun.replay.world.own_code import OwnCode
from afterrun.replay.world.seed import recover_seed

FOLDS = 5
EXAMPLES = 3


@dataclass
class Wrong:
    transcript: str
    arguments: Json
    path: str
    answered: Json
    real: Json


@dataclass
class ToolCheck:
    """The shares are of `calls`, and add up to 1."""

    tool: str
    calls: int = 0
    exact: float = 0
    estimated: float = 0
    gap: float = 0
    wrong: float = 0
    guessed_right: float = 0
    """Not exact, and equal to the real answer all the same."""
    examples: list[Wrong] = field(default_factory=list)
    usual_gap: str | None = None


def check_rules(
    rules: Rules,
    transcripts: list[Transcript],
    learned_from: set[str] | None,
    progress: Callable[[int, int], None],
) -> list[ToolCheck]:
    """With `learned_from` not known, any of the transcripts may have been."""
    tallies: dict[str, _Tally] = {}
    for done, (transcript, held_out) in enumerate(_with_rules(rules, transcripts, learned_from)):
        progress(done, len(transcripts))
        for real, answer in _rehearsed(transcript, held_out):
            if not rules[real.name].real:
                tallies.setdefault(real.name, _Tally()).add(transcript, real, answer)
    return [tallies[tool].summary(tool) for tool in sorted(tallies)]


def likely_mistakes(rules: Rules, tools: set[str]) -> Iterator[str]:
    """Names that are valid, and so near another that they are probably mistyped."""
    for tool, rule in rules.tools.items():
        if rule.table and rule.table not in rules.tables:
            for table in get_close_matches(rule.table, rules.tables, n=1, cutoff=0.8):
                yield f"{tool} uses {rule.table}, which `tables` lacks. Did you mean {table}?"
    yield from OwnCode(rules).mistakes({*tools, *rules.tools})


def _with_rules(
    rules: Rules, transcripts: list[Transcript], learned_from: set[str] | None
) -> Iterator[tuple[Transcript, Rules]]:
    """A conversation that was learned from gets the rules that the others alone give."""
    seen = [t for t in transcripts if learned_from is None or t.id in learned_from]
    yield from (
        (t, rules) for t in transcripts if learned_from is not None and t.id not in learned_from
    )
    sessions = sorted({transcript.session_id or transcript.id for transcript in seen})
    fold_of = {session: at % FOLDS for at, session in enumerate(sessions)}
    for fold in range(min(FOLDS, len(sessions))):
        others = [t for t in seen if fold_of[t.session_id or t.id] != fold]
        again = learn(map(Conversation.of, others), edited_part(rules), rules)
        tools = {
            name: Rule() if rule.is_empty else again[name] for name, rule in rules.tools.items()
        }
        held_out = replace(again, tools=tools)
        yield from ((t, held_out) for t in seen if fold_of[t.session_id or t.id] == fold)


def _rehearsed(transcript: Transcript, rules: Rules) -> Iterator[tuple[ToolCall, Answer]]:
    """The environment has the conversation's seed and none of its recordings."""
    setting = Conversation.of(transcript).setting
    seed = recover_seed(transcript.history_calls, transcript.tool_calls, rules, setting)
    said = [m.content for m in transcript.history + transcript.messages if m.role == "user"]
    told = [call.result for call in transcript.history_calls]
    with closing(Environment(seed, rules, setting, [said, told], [])) as environment:
        for call in transcript.tool_calls:
            if call.answered and isinstance(call.arguments, dict):
                yield call, environment._rehearse(call)


class _Tally:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._gaps: Counter[str] = Counter()
        self._examples: list[Wrong] = []

    def add(self, transcript: Transcript, real: ToolCall, answer: Answer) -> None:
        kind = fidelity(answer, real)
        self._counts.update(["calls", kind])
        if kind == "wrong" and len(self._examples) < EXAMPLES:
            self._examples.append(
                Wrong(transcript.id, real.arguments, *differences(answer, real)[0])
            )
        if answer.source == "gap":
            self._gaps[(answer.error or "").partition("\n")[0].rpartition("): ")[2]] += 1
        elif answer.estimated:
            self._counts["guessed_right"] += is_equal(answer, real)

    def summary(self, tool: str) -> ToolCheck:
        calls = self._counts.pop("calls")
        shares = {kind: count / calls for kind, count in self._counts.items()}
        usual = self._gaps.most_common(1)[0][0] if self._gaps else None
        return ToolCheck(tool, calls, **shares, examples=self._examples, usual_gap=usual)
