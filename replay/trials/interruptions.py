"""Finds where a trial stopped being a fair test of the agent, and which failures stand anyway.

A trial is interrupted by a gap, an outage, a call with an unknown effect, a known difference from
production, or a recorded turn that may not answer what the agent asked. The last needs most of the
code: it finds the questions in a reply, and compares them with those of the recorded agent.
"""

import re
import unicodedata
from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from afterrun.errors import Unknown
from afterrun.graders import outcome, trajectory
from afterrun.graders.comparison import Comparison
from afterrun.graders.grader import Grader
from afterrun.graders.judging.judge import Judge
from afterrun.model.diffs import OutcomeSummary
from afterrun.model.grading import Episode, Grade
from afterrun.model.naming import word_set
from afterrun.model.tool_status import is_accepted
from afterrun.model.transcript import Message, ToolCall, calls_in
from afterrun.model.values import Json, as_text, leaves, quoted, resolve_path, same
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.attempt import Attempt, Ending

_Kind = Literal["gap", "outage", "turn", "last question", "unknown effect", "doubt"]
_CAME_FIRST: dict[_Kind, str] = {
    "gap": "a gap came first",
    "outage": "an outage came first",
    "doubt": "the trial differed from production",
    "turn": "a recorded turn may not have answered its question",
    "last question": "no recorded turn answered its last question",
}

# Question marks and shared words are evidence in any language. The word lists only let more
# rewordings count as the same, so a language that they lack gives more doubt and never less.
_SENTENCE_END = re.compile(r"(?<=[.!?;؟])[\"')*]*+\s++|(?<=[。\uff01\uff1f।])|\n")
_QUESTION = re.compile(r"\?(?![\w=&])|[\uff1f؟¿՞፧]|[\u03b1-ωά-ώ];|か。?$|[까요]\?")
_REQUEST = re.compile(
    r"\b(?:please|kindly|i need|i'll need|i will need|let me know|tell me|send me|give me"
    r"|por favor|preciso d[eoa]|necesito|bitte|benotige|veuillez|besoin d|per favore|пожалуиста)\b"
    r"|^(?:provide|enter|confirm|reply|type|informe|confirme|digite|indique|indica|confirma)\b"
    r"|くたさい|请|請"
)
# Such a question ends a reply without holding anything up.
_CLOSING = re.compile(
    r"(?:any|some)thing else|(?:any|other|more|further) (?:\w+ )?(?:questions|help|assistance)"
    r"|algo mais|mais alg|algo mas|otra cosa|sonst noch|noch etwas|autre chose|qualcos.altro"
    r"|что-\w+ еще|еще что|他に|ほかに|其他|别的"
)
_FUNCTION_WORDS = word_set(
    "a an the to of for in on at by with from and or but so as is are was be been it its this that "
    "these those i me my we us you your yours do does did can could would will shall should may "
    "have has not what which s ll d t m if about just first now before here there also then "
    "o os um uma de da dos das no na para por com e ou que qual quais seu sua eu voce pode poderia "
    "nao esta el la los las un una del en con y cual su tu usted puede puedes podria es "
    "der die den dem ein eine ich sie ihr ihre ihren mir ist wie welche konnen konnten und fur zu "
    "um es sich le les une des du je vous votre est quel quelle pouvez pourriez moi et pour il "
    "lo di mi suo tuo puo puoi qual"
)
_ASKING_WORDS = word_set(
    "please kindly sure thanks thank hello hi sorry help need know let tell give send share "
    "provide enter say use like want wish mean id number reference exactly "
    "favor preciso informe informar diga dizer passar numero quer deseja gostaria necesito indique "
    "indicar decir decirme dar darme desea quiere bitte lautet nennen sagen geben nummer mochten "
    "benotige veuillez indiquer donner plait voulez souhaitez favore"
)
_AGREEING_WORDS = word_set(
    "confirm confirmation proceed continue go ahead ok okay correct right yes agree "
    "confirma confirmar confirme confirmas posso prosseguir continuar certo sim puedo procedo "
    "proceder correcto si bestatigen fortfahren soll richtig ja nein confirmez confirmer continuer "
    "oui conferma confermi procedere"
)
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_STEM_LENGTH = 5
_MAX_TEXT_LENGTH = 20_000


@dataclass(frozen=True)
class Interruption:
    """The point in an attempt after which the agent is not to blame for what it did."""

    attempt: Attempt
    kind: _Kind
    at: int
    """How many messages of the conversation came before it."""
    reason: str | None = None
    answer: str | None = None
    """The agent's final answer, if that came before the interruption too."""

    @cached_property
    def so_far(self) -> Episode:
        """Return the episode up to the interruption."""
        return self.attempt.rewound_to(self.at).episode(self.answer)

    @cached_property
    def idle(self) -> Episode:
        """Return the episode of an agent that calls nothing and gives a meaningless answer."""
        return self.attempt.rewound_to(0).episode("I see.")

    def limited(self, grader: Grader, final: Grade) -> Grade:
        """Return the grade that counts, given the grade of the whole episode.

        A failure stands only if something that the agent had done before the interruption caused
        it.
        """
        if final.verdict not in ("fail", "unknown"):
            return final
        is_about_the_state = final.verdict == "unknown" and final.layer == "outcome"
        if self.kind == "unknown effect" and not is_about_the_state:
            return final
        early = grader(self.so_far)
        if early.verdict == "fail" and self._failure_stands(grader, early):
            return early
        if final.verdict == "unknown":
            return final
        reason = f"not held against the agent, since {_CAME_FIRST[self.kind]}: {final.reason}"
        return replace(final, verdict="unknown", reason=reason, step=None)

    def was_overcome(self, graders: list[Grader]) -> bool:
        """Return whether an agent that got stuck here would fail one of these graders."""
        return any(
            grader(self.so_far).verdict == "fail"
            or (grader.options.layer == "outcome" and grader(self.idle).verdict == "fail")
            for grader in graders
            if grader.options.gates and not isinstance(grader.check, Judge)
        )

    def _failure_stands(self, grader: Grader, early: Grade) -> bool:
        """Return whether a failure of the episode so far is the agent's fault.

        Not having done the job yet is no fault, so a grader that an idle agent also fails has to
        name the call that it blames.
        """
        if grader.check is trajectory.no_unrecovered_error:
            return False  # The agent had no chance to recover.
        if grader(self.idle).verdict == "pass":
            return True
        if early.step is None:
            return False
        return grader.check is not outcome.state or not self._was_under_way(grader, early.step)

    def _was_under_way(self, state: Grader, step: int) -> bool:
        """Return whether a value that is not the expected one may be a step towards it."""
        task, expected = self.attempt.task, state.settings["equals"]
        blamed = self.so_far.tool_calls[step]
        if task.spec.reference and {blamed.name: blamed.arguments} in task.spec.reference.calls:
            return True
        path = resolve_path(state.settings["path"], task.spec.seed)
        next_calls = calls_in(self.attempt.messages[self.at :][:1])
        rules = [task.rules[call.name] for call in next_calls]
        if any(r.updates == path[0] and r.fields_written & {*path[2:3], "*"} for r in rules):
            return True
        heard = sum(message.role == "user" for message in self.attempt.messages[: self.at])
        said = [task.spec.input, *task.spec.turns]
        if any(
            _says(text, said[heard:]) and not _says(text, said[:heard]) for text in _texts(expected)
        ):
            return True
        try:
            found = self.so_far.outcome.value(path)
        except Unknown:
            return True
        is_list = isinstance(found, list) and isinstance(expected, list)
        return is_list and Counter(map(as_text, found)) < Counter(map(as_text, expected))


def first_interruption(attempt: Attempt, ending: Ending, final: Episode) -> Interruption | None:
    """Return the earliest gap, outage or unanswered question of an attempt, if it has one."""
    found, count = [], len(attempt.messages)
    if attempt.first_gap is not None:
        gap = attempt.calls[attempt.first_gap]
        found.append(Interruption(attempt, "gap", attempt.place_of(gap), gap.error))
    if ending.kind in ("outage", "broken"):
        at = attempt.messages_before(ending.at)
        found.append(Interruption(attempt, "outage", at, ending.text))
    if attempt.doubt:
        found.append(Interruption(attempt, "doubt", *attempt.doubt))
    if attempt.task.spec.turns and attempt.has_recorded_user:
        messages = final.transcript.messages
        if turn := _first_unanswered(attempt.task, messages):
            found.append(Interruption(attempt, "turn", turn.at, turn.reason))
        elif ending.kind == "answered" and (
            last := _last_question_unanswered(attempt.task, messages)
        ):
            found.append(Interruption(attempt, "last question", count, last.reason, ending.text))
    return min(found, key=lambda one: one.at, default=None)


def first_unknown_effect(attempt: Attempt, final: Episode) -> Interruption | None:
    """Return the point at which the outcome became unknown, if it did.

    A recording that is served for a tool with no rule has that effect.
    """

    def is_hidden(episode: Episode) -> bool:
        return OutcomeSummary.of(episode.outcome).changes is None

    if not is_hidden(final):
        return None
    lengths = range(2, len(attempt.messages) + 1)
    shown = bisect_left(lengths, True, key=lambda n: is_hidden(attempt.rewound_to(n).episode(None)))
    return Interruption(attempt, "unknown effect", shown + 1)


def _texts(value: Json) -> list[str]:
    return [as_text(leaf) for leaf in leaves(value) if leaf != ""]


def _says(text: str, messages: list[str]) -> bool:
    return any(Comparison().occurs(text, message) for message in messages)


@dataclass(frozen=True)
class _Unanswered:
    """A question of the agent's that the recorded turns may not answer."""

    at: int
    """How many messages of the conversation came before the answer was due."""
    reason: str


@dataclass(frozen=True)
class _Exchange:
    """One of the user's later messages, with what the agent did around it."""

    before: list[Message]
    said: str
    after: list[Message]

    @property
    def reply(self) -> str:
        return self.before[-1].content or ""

    @property
    def next_reply(self) -> str:
        return (self.after[-1].content or "") if self.after else ""


def _first_unanswered(task: Task, messages: list[Message]) -> _Unanswered | None:
    """Return the first question that a recorded turn is not shown to have answered."""
    starts = [at for at, message in enumerate(messages) if message.role == "user"]
    replies, ends = task.spec.recorded.replies, [*starts[1:], len(messages)]
    for turn, at in enumerate(starts[1:]):
        exchange = _Exchange(
            messages[:at], messages[at].content or "", messages[at + 1 : ends[turn + 1]]
        )
        has_acted = bool(calls_in(messages[starts[turn] : at]))
        if replies:
            fits = _is_expected(exchange, replies[turn], has_acted) or _was_used(exchange, task)
        else:
            fits = not _was_ignored(exchange)
        if not fits:
            question = quoted(questions_in(exchange.reply) or exchange.reply)
            return _Unanswered(
                at,
                f"the agent asked {question}, which the recorded turn {quoted(exchange.said)} may "
                "not answer: run the task with --simulate-user, or give it a `user`",
            )
    return None


def _last_question_unanswered(task: Task, messages: list[Message]) -> _Unanswered | None:
    """Return a new question in the agent's last answer, for which no recorded turn was left."""
    recorded, question = task.spec.recorded, questions_in(messages[-1].content or "")
    if not recorded.replies or not question or messages[-1].role != "assistant":
        return None
    # The user has answered these already, or had no more to say after them.
    earlier = [*recorded.replies, recorded.answer or ""]
    if any(questions_in(reply) and asks_nothing_new(question, reply) for reply in earlier):
        return None
    return _Unanswered(
        len(messages),
        f"the agent asked {quoted(question)}, and no recorded turn was left to answer: run the "
        "task with --simulate-user, or give it a `user`",
    )


def _is_expected(exchange: _Exchange, recorded: str, has_acted: bool) -> bool:
    """Return whether the agent asked nothing, or only what the recorded agent did."""
    if question := questions_in(exchange.reply):
        return asks_nothing_new(question, recorded, exchange.said)
    if has_acted or not _may_hide_a_request(exchange.reply):
        return True
    return subjects_of(exchange.reply) <= subjects_of(recorded) | subjects_of(exchange.said)


def _was_used(exchange: _Exchange, task: Task) -> bool:
    """Return whether the agent took the turn for its answer, whatever words it had asked in.

    It did if it then made a call of the recorded or the right run, or put a value from the turn to
    a use that proves it: a look-up that succeeds, or the argument that such a run passed it in.
    """
    question, again = questions_in(exchange.reply), questions_in(exchange.next_reply)
    if question and again and subjects_of(again) == subjects_of(question) != set():
        return False
    reference = task.spec.reference.calls if task.spec.reference else []
    known = task.recorded_calls + [ToolCall(*entry) for one in reference for entry in one.items()]
    earlier = calls_in(exchange.before)
    told = "\n".join(message.content or "" for message in exchange.before if message.role == "user")
    for call in calls_in(exchange.after):
        if any(_is_repeat(call, one) for one in earlier) or not isinstance(call.arguments, dict):
            continue
        if any(_is_repeat(call, one) for one in known):
            return True
        rule = task.rules[call.name]
        is_lookup = (rule.reads or rule.finds) and is_accepted(call)
        for name, value in call.arguments.items():
            is_usual = any(
                one.name == call.name
                and isinstance(one.arguments, dict)
                and _draws_on(one.arguments.get(name), exchange.said, told)
                for one in known
            )
            if (is_lookup or is_usual) and _draws_on(value, exchange.said, told):
                return True
    return False


def _draws_on(value: object, said: str, told_before: str) -> bool:
    """Return whether a value holds something that the user said in this turn, and not before."""
    texts = [as_text(leaf) for leaf in leaves(value) if not isinstance(leaf, bool | None)]
    occurs = Comparison().occurs
    return any(text and occurs(text, said) and not occurs(text, told_before) for text in texts)


def _was_ignored(exchange: _Exchange) -> bool:
    """Return whether the agent made no call after a turn, and asked its question again.

    Without a record of what the turn answered, that is the only sign that it did not fit.
    """
    question = questions_in(exchange.reply)
    return (
        bool(question and questions_in(exchange.next_reply))
        and not calls_in(exchange.after)
        and subjects_of(question).isdisjoint(subjects_of(exchange.said))
        and subjects_of(question) <= subjects_of(exchange.next_reply)
    )


def _is_repeat(call: ToolCall, other: ToolCall) -> bool:
    return call.name == other.name and same(call.arguments or {}, other.arguments or {})


def questions_in(reply: str) -> str:
    """Return the sentences that wait for the user, with the lists that they announce."""
    asked, is_listing = [], False
    for sentence in filter(str.strip, _SENTENCE_END.split(reply[-_MAX_TEXT_LENGTH:])):
        plain = _plain(sentence)
        is_item = is_listing and bool(re.match(r"[-*•\d]", plain))
        waits = (_QUESTION.search(sentence) or _REQUEST.search(plain)) and not _CLOSING.search(
            plain
        )
        if waits or is_item:
            asked.append(sentence)
        is_listing = is_item or (bool(waits) and plain.endswith(":"))
    return "\n".join(asked)


def _may_hide_a_request(reply: str) -> bool:
    """Return whether a reply is in a language whose requests only a question mark would show."""
    found = _words(reply)
    has_script = bool(re.search(f"[{_UNSPACED_SCRIPTS}]", reply))
    is_read = sum(len(word) > 1 and word in _FUNCTION_WORDS for word in found) * 8 >= len(found)
    return (has_script or len(found) > 2) and not is_read


def asks_nothing_new(question: str, earlier: str, answer: str = "") -> bool:
    """Return whether a question asks only what an earlier reply did, or what `answer` speaks of."""
    asked = questions_in(earlier) or earlier
    mine, theirs = subjects_of(question), subjects_of(asked)
    if not mine <= subjects_of(earlier) | subjects_of(answer):
        return False
    if _seeks_consent(question) != _seeks_consent(asked) and not (mine and mine == theirs):
        return bool(mine) and (not theirs or mine <= subjects_of(answer))
    return bool(mine & (theirs | subjects_of(answer))) or not theirs or _seeks_consent(question)


def subjects_of(text: str) -> set[str]:
    """Return the stems of the words that say what a text is about."""
    stems = set()
    for word in _words(text):
        if re.match(f"[{_UNSPACED_SCRIPTS}]", word):
            # Hiragana is mostly grammar. The rest has no spaces, so its pairs stand for words.
            runs = re.findall("[^\u3040-\u309f]+", word)
            stems |= {run[at : at + 2] for run in runs for at in range(max(1, len(run) - 1))}
        elif (
            word not in _FUNCTION_WORDS
            and word not in _ASKING_WORDS
            and word not in _AGREEING_WORDS
        ):
            stems.add(word if re.search(r"\d", word) else word.removesuffix("s")[:_STEM_LENGTH])
    return stems


def _seeks_consent(question: str) -> bool:
    return not _AGREEING_WORDS.isdisjoint(_words(question))


def _words(text: str) -> list[str]:
    return re.findall(
        rf"[{_UNSPACED_SCRIPTS}]+|[^\W_{_UNSPACED_SCRIPTS}]+", _plain(text[-_MAX_TEXT_LENGTH:])
    )


def _plain(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text.casefold().replace("\u2019", "'"))
    return "".join(one for one in letters if not unicodedata.combining(one)).strip()
