"""The parts of `intercept: model` that need no server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from afterrun import load_task
from afterrun.errors import AfterrunError
from afterrun.model.transcript import ToolDefinition
from afterrun.replay.agents.tool_options import doubt_skipped_options
from afterrun.replay.gateway import streams
from afterrun.replay.gateway.addresses import Providers
from afterrun.replay.gateway.apis import api_at
from afterrun.replay.gateway.apis.protocol import AskedCall, Result, Round
from afterrun.replay.gateway.memory import Delivery, Item, Memory
from afterrun.replay.gateway.owners import Offer, Owners
from afterrun.replay.trials.attempt import Attempt
from helpers import EXAMPLE
from trials import LOOK, SEED

CHAT, RESPONSES, MESSAGES = map(api_at, ("/chat/completions", "/responses", "/messages"))
KEYS = st.sampled_from(
    "type index delta choices message tool_calls function id name arguments content content_block "
    "partial_json item response output output_index usage input call_id role text".split()
)
WORDS = st.sampled_from(
    "message_start content_block_start content_block_delta message_delta message_stop tool_use "
    "response.completed response.output_item.done function_call assistant {}".split()
)
VALUES = st.recursive(
    st.none() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=12,
)


def task_with(project, tools=None, **fields):
    project.write("evals/tools.yaml", (EXAMPLE / "evals/tools.yaml").read_text())
    rules = project.yaml("evals/tools.yaml")
    project.write("evals/tools.yaml", rules | {"tools": rules["tools"] | (tools or {})})
    return load_task(project.write("evals/tasks/t.yaml", {"input": "Hi", "seed": SEED} | fields))


@given(st.lists(st.dictionaries(st.text(), st.text())), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_events_are_read_as_they_were_written(events, line_end):
    written = b": hello\n\n" + streams.write_events(events, named=True)
    assert streams.read_events(written.replace(b"\n", line_end)) == events


@given(st.sampled_from([CHAT, RESPONSES, MESSAGES]), st.lists(st.dictionaries(KEYS, VALUES)))
def test_no_call_survives_in_a_stream_of_any_shape(api, events):
    ends = [{"type": "message_stop"}, {"[DONE]": True}]
    reply = api.joined(events + ends) or {}
    one = Round({}, reply, calls := api.calls(reply), [Result(call, "") for call in calls])
    assert api.calls(api.without(reply, one.hidden_ids)) == []
    assert api.calls(api.joined(api.shown_events(events + ends, one, None, {})) or {}) == []


def test_calls_are_told_apart_where_a_provider_gives_all_one_index():
    pieces = [{"index": 0, "id": id, "function": {"name": id, "arguments": "{}"}} for id in "ab"]
    events = [{"choices": [{"delta": {"tool_calls": [piece]}}]} for piece in pieces]
    reply = CHAT.joined([*events, {"[DONE]": True}])
    first, second = CHAT.calls(reply)
    shown = CHAT.shown_events(
        events, Round({}, reply, [first, second], [Result(first, "")]), {}, {}
    )
    assert [event["choices"][0]["delta"] for event in shown] == [{}, {"tool_calls": pieces[1:]}]


def test_a_server_tool_is_the_providers_and_goes_back_as_it_came():
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "x"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
        {"type": "tool_use", "id": "t", "name": "get_order", "input": {}},
    ]
    reply = {"content": blocks, "container": {"id": "box"}}
    [call] = MESSAGES.calls(reply)
    request = MESSAGES.continued({}, [Round({}, reply, [call], [Result(call, "Found.")])])
    assert (request["messages"][0]["content"], request["container"]) == (blocks, "box")


def user(words):
    return {"role": "user", "content": words}


def assistant(words):
    return {"role": "assistant", "content": words}


def restored(conversation, *exchanges, tools=("get_order",)):
    """Return a request's roles, after (question, answer) exchanges with a hidden call each."""
    doubts = []
    memory, call = Memory(doubts.append), {"id": "c", "function": {"name": "get_order"}}
    asked = {"choices": [{"message": {"tool_calls": [call]}}]}
    hidden = Round({}, asked, calls := CHAT.calls(asked), [Result(calls[0], "Found.")])
    for question, answer in exchanges:
        last = Round({}, {"choices": [{"message": assistant(answer)}]}, [])
        memory.add(Delivery(CHAT, Item(user(question)), [hidden], last))
    request = memory.restored(
        CHAT, {"messages": conversation, "tools": [{"name": t} for t in tools]}
    )
    return "".join(message["role"][0] for message in request["messages"])


def test_a_reply_is_found_again_though_texts_repeat_or_change():
    yes, done = user("Yes."), assistant("Done.")
    assert restored([yes, done, yes, done, yes], ("Yes.", "Done.")) == "uauatau"
    assert restored([yes, assistant("Bot: Done."), yes], ("Yes.", "Done.")) == "uatau"
    assert restored([yes, done, yes], ("Context: ... Yes.", "Done. ")) == "uatau"
    assert restored([yes], ("Yes.", "Done.")) == "u"
    assert restored([yes, assistant("Safe."), yes], ("Yes.", "Done."), tools=()) == "uau"


@pytest.mark.parametrize(
    ("name", "arguments", "about", "forced", "kind"),
    [
        ("get_order", {}, None, "get_order", "environment"),
        ("send_email", {"to": "a"}, None, "send_email", "environment"),
        ("search", {"q": "a"}, None, "search", "environment"),
        ("bulk_get_order", {}, None, False, "environment"),
        ("transfer_to_savings", {"amount": 5}, None, False, "environment"),
        ("transfer_to_human_agents", {"summary": "Angry."}, None, False, "environment"),
        ("transfer_to_sales", {}, None, False, "own"),
        ("escalate", {"order_id": "A"}, "Handoff to the Boss agent to handle it.", False, "own"),
        ("pass_on", {}, None, False, "own"),
        ("ask_expert", {"question": "Why?"}, None, False, "own"),
        ("final_result", {}, None, False, "output"),
        ("Weather", {}, None, True, "output"),
        ("Weather", {}, None, False, "environment"),
        ("record_summary", {}, None, "record_summary", "output"),
    ],
)
def test_who_answers_a_call(project, name, arguments, about, forced, kind):
    tools = {
        "search": {"touches": "nothing"},
        "ask_expert": {"touches": "nothing", "sub_agent": True},
    }
    recorded = {"calls": [{"tool": "pass_on", "arguments": {}, "result": {"assistant": "Boss"}}]}
    owners = Owners(task_with(project, tools, recorded=recorded), [])
    offered = {one: ToolDefinition(one, about) for one in (name, "update_address")}
    owner = owners.of(AskedCall("c", name, arguments, {}), Offer(offered, forced))
    assert (owner.kind, owner.tool) == (kind, name)


def test_a_tool_after_which_the_recorded_agent_had_others_is_doubted(project):
    calls = [{"tool": "consult", "result": "Moved."}, {"tool": "update_address"}]
    owners = Owners(task_with(project, recorded={"calls": calls}), [])

    def remark(*tools):
        offer = Offer({name: ToolDefinition(name) for name in tools})
        return owners.of(AskedCall("c", "consult", {}, {}), offer).remark

    assert "a handoff or a sub-agent" in remark("consult")
    assert remark("consult", "update_address") is None


@pytest.mark.parametrize(
    ("file", "source", "doubted_from"),
    [
        ("a.py", "@function_tool(needs_approval=True)\ndef get_order(): ...", 1),
        ("a.py", "@function_tool(needs_approval=False)\ndef get_order(): ...", None),
        ("a.py", "@tool(needs_approval=True)\ndef refund(): ...\ndef get_order(): ...", None),
        ("a.py", "tools = [Tool(get_order, requires_approval=True)]", 1),
        ("a.py", "def get_order():\n    interrupt('Sure?')", 1),
        ("a.py", "Middleware(interrupt_on={'refund': True, 'get_order': True})", 1),
        ("a.py", "Middleware(interrupt_on={'refund': True, 'get_order': False})", None),
        ("a.py", "graph.compile(interrupt_before=['tools'])", 1),
        ("a.py", "@tool(return_direct=True)\ndef get_order(): ...", 2),
        ("a.py", "StopAtTools(stop_at_tool_names=['get_order'])", 2),
        ("a.py", "Agent(tool_use_behavior='stop_on_first_tool')", 2),
        ("a.ts", "const tools = { get_order: tool({ needsApproval: async () => true }) };", 1),
        ("a.ts", "generateText({ stopWhen: hasToolCall('get_order') });", 2),
    ],
)
def test_what_a_framework_would_do_around_a_call_is_doubted(project, file, source, doubted_from):
    project.write(file, source)
    attempt = Attempt(task_with(project))
    attempt.call(*LOOK)
    doubt_skipped_options(attempt, project.root, [])
    assert (attempt.doubt and attempt.doubt[0]) == doubted_from


def forwarded(variables, name, path):
    providers = Providers(variables)
    return providers.url(providers.variables("")[name][1:] + path)


def test_requests_go_to_the_provider_that_the_variables_name():
    assert forwarded({}, "OPENAI_API_BASE", "/responses") == "https://api.openai.com/v1/responses"
    for path in ("/v1/messages", "/messages"):
        assert forwarded({}, "ANTHROPIC_BASE_URL", path) == "https://api.anthropic.com/v1/messages"
    proxy = {"OPENAI_API_BASE": "http://llm.test/api/v1", "LLM_URL": "http://llm.test/api/v2"}
    assert forwarded(proxy, "OPENAI_BASE_URL", "/x") == "http://llm.test/api/v1/x"
    assert forwarded(proxy, "LLM_URL", "/x") == "http://llm.test/api/v2/x"
    assert list(Providers(proxy).plain_addresses()) == ["llm.test:80"]
    azure = {"AZURE_OPENAI_ENDPOINT": "https://shop.test/"}
    assert forwarded(azure, "AZURE_OPENAI_ENDPOINT", "openai") == "https://shop.test/openai"
    assert "OPENAI_BASE_URL" not in Providers(azure).variables("")


@pytest.mark.parametrize("value", ["localhost:8000/v1", "http://", "http://a:b", "http://[::1"])
def test_an_address_that_is_no_url_is_refused(value):
    with pytest.raises(AfterrunError, match="OPENAI_BASE_URL is not a URL"):
        Providers({"OPENAI_BASE_URL": value})
