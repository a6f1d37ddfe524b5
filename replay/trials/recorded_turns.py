"""Whether a task's recorded turns still answer what the agent under test asked."""

from dataclasses import dataclass

from afterrun.graders.comparison import Comparison
from afterrun.model.refusals import is_accepted
from afterrun.model.transcript import Message, ToolCall, calls_in
from afterrun.model.values import as_text, leaves, quoted, same
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.questions import asked_in, asks_nothing_new, may_ask_unseen, subjects_of


@dataclass(frozen=True)
class Unanswered:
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


def first_unanswered(task: Task, messages: list[Message]) -> Unanswered | None:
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
            fits = not _was_useless(exchange)
        if not fits:
            question = quoted(asked_in(exchange.reply) or exchange.reply)
            return Unanswered(
                at,
                f"the agent asked {question}, which the recorded turn {quoted(exchange.said)} may "
                "not answer: run the task with --simulate-user, or give it a `user`",
            )
    return None


def left_open(task: Task, messages: list[Message]) -> Unanswered | None:
    """Return a new question in the agent's last answer, for which no recorded turn was left."""
    recorded, question = task.spec.recorded, asked_in(messages[-1].content or "")
    if not recorded.replies or not question or messages[-1].role != "assistant":
        return None
    # The user has answered these already, or had no more to say after them.
    earlier = [*recorded.replies, recorded.answer or ""]
    if any(asked_in(reply) and asks_nothing_new(question, reply) for reply in earlier):
        return None
    return Unanswered(
        len(messages),
        f"the agent asked {quoted(question)}, and no recorded turn was left to answer: run the "
        "task with --simulate-user, or give it a `user`",
    )


def _is_expected(exchange: _Exchange, recorded: str, has_acted: bool) -> bool:
    """Return whether the agent asked nothing, or only what the recorded agent did."""
    if question := asked_in(exchange.reply):
        return asks_nothing_new(question, recorded, exchange.said)
    if has_acted or not may_ask_unseen(exchange.reply):
        return True
    return subjects_of(exchange.reply) <= subjects_of(recorded) | subjects_of(exchange.said)


def _was_used(exchange: _Exchange, task: Task) -> bool:
    """Return whether the agent took the turn for its answer, whatever words it had asked in.

    It did if it then made a call of the recorded or the right run, or put a value from the turn to
    a use that proves it: a look-up that succeeds, or the argument that such a run passed it in.
    """
    question, again = asked_in(exchange.reply), asked_in(exchange.next_reply)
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
    texts = [as_text(leaf) for leaf in leaves(value) if not isinstance(leaf, bool | None)]
    occurs = Comparison().occurs
    return any(text and occurs(text, said) and not occurs(text, told_before) for text in texts)


def _was_useless(exchange: _Exchange) -> bool:
    """With no record of what the turn answered, only a repeated question shows a misfit."""
    question = asked_in(exchange.reply)
    return (
        bool(question and asked_in(exchange.next_reply))
        and not calls_in(exchange.after)
        and subjects_of(question).isdisjoint(subjects_of(exchange.said))
        and subjects_of(question) <= subjects_of(exchange.next_reply)
    )


def _is_repeat(call: ToolCall, other: ToolCall) -> bool:
    return call.name == other.name and same(call.arguments or {}, other.arguments or {})
