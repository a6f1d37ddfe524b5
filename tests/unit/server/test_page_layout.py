"""How the web pages lay out conversations and charts."""

from datetime import UTC, datetime, timedelta

from hypothesis import given
from hypothesis import strategies as st

from afterrun.model.transcript import Message, Transcript
from afterrun.server.web.charts import number_axis, time_axis
from afterrun.server.web.page import NestedBlock, arrange
from afterrun.server.web.runs import find_divergence
from helpers import assembled, call, chat, said, span, tool_span

START = datetime.fromtimestamp(1_790_000_000, UTC)


def test_steps_keep_their_time_and_tokens_and_sub_agents_nest():
    def agent(name):
        return {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}

    def reply(text):
        return chat([said("user", f"to {text}")], text, usage__input_tokens=7)

    made = assembled(
        span(1, agent("lead")),
        span(2, reply("lead")),
        span(3, tool_span("ask", {}, "x"), until=43),
        span(4, agent("helper"), parent=3),
        span(5, tool_span("ask_on", {}, "y", id="d"), parent=4),
        span(6, agent("expert"), parent=5),
        span(7, reply("expert"), parent=6),
        span(8, reply("helper"), parent=4),
    )

    def shape(items):
        return [{i.agent: shape(i.inside)} if isinstance(i, NestedBlock) else 1 for i in items]

    assert shape(arrange(made.messages)) == [1, 1, 1, {"helper": [1, {"expert": [1, 1]}, 1, 1]}]
    thought, asked = made.messages[1].effort, made.tool_calls[0].effort
    assert (thought.input_tokens, thought.output_tokens, thought.duration_ms) == (7, None, 0.5)
    assert (asked.start_ms, asked.duration_ms) == (2, 40)


MESSAGES = st.lists(
    st.builds(
        lambda text, names: Message("assistant", text, [call(name, {}) for name in names]),
        st.sampled_from("ab"),
        st.lists(st.sampled_from("xy"), max_size=2),
    ),
    max_size=5,
)


@given(MESSAGES, MESSAGES, MESSAGES)
def test_no_call_that_differs_is_folded_away_as_shared(start, left, right):
    sides = [Transcript("t", messages=start + own) for own in (left, right)]
    split = find_divergence(*sides)
    names = [[made.name for made in side.tool_calls] for side in sides]
    assert split.calls_differ == (names[0] != names[1])
    assert names[0][: split.common_calls] == names[1][: split.common_calls]
    for side, at in zip(sides, split.at, strict=True):
        assert at >= len(start)
        assert sum(len(one.tool_calls) for one in side.messages[:at]) <= split.common_calls


def test_a_common_start_is_shared_when_parallel_calls_are_only_partly_the_same():
    def side(*names):
        calls = [call(name, {}) for name in names]
        return Transcript("t", messages=[Message("user", "hi"), Message("assistant", None, calls)])

    assert find_divergence(side("x"), side("x", "y")).at == (2, 1)
    assert find_divergence(side("x", "y"), side("x", "z")).at == (1, 1)


@given(st.floats(-1e12, 1e12), st.floats(0, 1e12), st.integers(0, 10**9))
def test_an_axis_holds_its_values_with_few_ticks(low, size, seconds):
    low, size = round(low, 6), round(size, 6)
    axis = number_axis(low, low + size, str)
    assert axis.at(low) >= -0.1 and axis.at(low + size) <= 100.1 and len(axis.ticks) <= 7
    assert 1 <= len(time_axis(START, START + timedelta(seconds=seconds)).ticks) <= 7
