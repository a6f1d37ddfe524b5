"""`tools check`: what trials serve, against conversations that the rules were not learned from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from afterrun.model.transcript import ToolCall, Transcript
from afterrun.model.values import Json, dump_json
from afterrun.replay.environment.environment import Answer
from afterrun.replay.environment.fidelity import differences, fidelity, is_equal
from afterrun.replay.environment.rehearsal import rehearsed
from afterrun.replay.promote.borrowing import borrow_recordings
from afterrun.replay.promote.gathered import Gathered
from afterrun.replay.promote.lenders import Lender
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.own_code import OwnCode
from afterrun.replay.simulators.records.rules import Rule, Rules
from afterrun.replay.simulators.records.rules_file import edited_part
from afterrun.replay.simulators.records.scope import Setting
from afterrun.replay.simulators.records.seed import recover_seed
from afterrun.replay.simulators.records.statuses import mark_statuses

FOLDS = 5
EXAMPLES = 3
LENDERS = 3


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
    lenders = _lenders(transcripts)
    for done, (transcript, held_out) in enumerate(_with_rules(rules, transcripts, learned_from)):
        progress(done, len(transcripts))
        near = [Lender(one, held_out) for one in lenders[transcript.id]]
        for real, answer in _rehearsed(transcript, held_out, near):
            if not rules[real.name].real:
                tallies.setdefault(real.name, _Tally()).add(transcript, real, answer)
    checks = [tallies[tool].summary(tool) for tool in sorted(tallies)]
    for check in checks:
        rule = rules[check.tool]
        if check.gap == 1 and rule.verb and rule.learned and rule.learned.conversations == 1:
            check.usual_gap = "its rule comes from one conversation, and no other can test it"
    return checks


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
            name: Rule(learned=rule.learned) if rule.is_empty else again[name]
            for name, rule in rules.tools.items()
        }
        held_out = replace(again, tools=tools)
        yield from ((t, held_out) for t in seen if fold_of[t.session_id or t.id] == fold)


def _rehearsed(
    transcript: Transcript, rules: Rules, lenders: list[Lender]
) -> Iterator[tuple[ToolCall, Answer]]:
    setting, history = Setting.of(transcript), transcript.history_calls
    mark_statuses([history + transcript.tool_calls], rules)
    seed = recover_seed(history, transcript.tool_calls, rules, setting)
    said = [m.content for m in transcript.history + transcript.messages if m.role == "user"]
    gathered = Gathered(seed, rules, setting, transcript.tool_calls)
    borrow_recordings(gathered, transcript, lenders)
    told = [said, [call.result for call in history]]
    return rehearsed(transcript.tool_calls, seed, rules, setting, told, gathered.recordings)


def _lenders(transcripts: list[Transcript]) -> dict[str, list[Transcript]]:
    """Return for each transcript a few others that made one of its calls too."""
    callers: dict[str, list[Transcript]] = defaultdict(list)
    for transcript in transcripts:
        for asked in _calls_spelled(transcript):
            callers[asked].append(transcript)
    found = {}
    for transcript in transcripts:
        # The rarest calls come first, since they are about the same customer.
        groups = sorted((callers[asked] for asked in _calls_spelled(transcript)), key=len)
        others = (one for group in groups for one in group[: LENDERS + 1] if one is not transcript)
        found[transcript.id] = list({one.id: one for one in others}.values())[:LENDERS]
    return found


def _calls_spelled(transcript: Transcript) -> list[str]:
    return list(dict.fromkeys(dump_json([c.name, c.arguments]) for c in transcript.tool_calls))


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
