"""`intercept: model` with the official Python SDKs. Only the model is scripted."""

import gzip
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import httpx2
import pytest

from afterrun.errors import AfterrunError
from helpers import EXAMPLE, NEW, OLD, listening
from providers import STREAM, anthropic_error, in_stream, openai_error
from scripted_model import DOWN, PRICES
from scripted_provider import THOUGHT, Raw, scripted_provider
from tool_loops import PROMPT, Chat, Messages, Responses, intercepted
from trials import LOOK, MOVED, SEED, write

MOVE, HANDOFF, CLOCK = write(NEW), ("transfer_to_billing", {}), ("clock", {})
KEEPS_REASONING = {"store": False, "include": ["reasoning.encrypted_content"]}
AGENTS = {
    "chat": Chat,
    "responses": Responses,
    "unstored": partial(Responses, **KEEPS_REASONING),
    "chain": partial(Responses, keeper="chain"),
    "conversation": partial(Responses, keeper="conversation"),
    "messages": Messages,
}
each_api = pytest.mark.parametrize("make", [Chat, Responses, Messages])
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def shop(project):
    project.write("afterrun.yaml", {"prices": PRICES, "unwrapped": ["clock"]})
    project.write("evals/tools.yaml", (EXAMPLE / "evals/tools.yaml").read_text())
    set_task(project)
    return project


def set_task(project, **fields):
    task = {"input": f"Move A-100 to {NEW}.", "seed": SEED, "graders": [MOVED]}
    project.write("evals/tasks/t.yaml", task | fields)


def replies(*parts):
    """Return a model that gives these replies in order, and then repeats the last."""
    left = list(parts)

    def model(seen):
        reply = left.pop(0) if len(left) > 1 else left[0]
        return reply(seen) if callable(reply) else reply

    return model


def names(trial):
    return [call.name for call in trial.transcript.tool_calls]


@streamed_or_not
@pytest.mark.parametrize("make", AGENTS.values(), ids=AGENTS)
def test_the_model_sees_what_it_would_in_production(shop, make, stream):
    set_task(shop, turns=["Thanks.", "Thanks."])
    script = [
        [THOUGHT, "Let me look.", LOOK],
        [THOUGHT, "Passing you on.", LOOK, HANDOFF, MOVE, CLOCK, LOOK],
        [THOUGHT, LOOK, LOOK],
        [THOUGHT, "Done."],
        "Done.",
        LOOK,
        "Done.",
    ]
    make = partial(make, stream=stream)
    trial, agent, provider = intercepted(shop, make, replies(*script))
    assert (trial.status, provider.refusals) == ("pass", []), trial.reason
    assert agent.ran == ["transfer_to_billing", "clock"]

    with scripted_provider(replies(*script)) as production:
        unguarded = make(production.variables)
        for message in ("Move it.", "Thanks.", "Thanks."):
            unguarded(message)
    assert [seen.outline for seen in provider.seen] == [seen.outline for seen in production.seen]
    assert provider.seen[-1].results["get_order"]["address"] == NEW


@streamed_or_not
@each_api
def test_it_gives_the_transcript_of_an_agent_that_sends_no_spans(shop, make, stream):
    model = replies([THOUGHT, "Let me look.", LOOK], [MOVE, HANDOFF], "Done.")
    trial, agent, _ = intercepted(shop, partial(make, stream=stream), model)
    found = trial.transcript
    assert [(m.role, m.content) for m in found.messages] == [
        ("user", f"Move A-100 to {NEW}."),
        ("assistant", "Let me look."),
        ("assistant", None),
        ("assistant", "Done."),
    ]
    assert names(trial) == ["get_order", "update_address", "transfer_to_billing"]
    assert found.tool_calls[0].result["address"] == OLD
    assert found.tool_calls[2].result == {"ran": "transfer_to_billing"}
    assert (found.system_prompt, found.model, len(found.tools)) == (PROMPT, "scripted", 4)
    assert (found.llm_calls, found.input_tokens, found.output_tokens) == (3, 2700, 300)
    assert found.cost_usd == pytest.approx(0.03) and found.harness and not found.warnings
    did_not_ask = make is Chat and stream
    assert agent.usages == ([None, None] if did_not_ask else [1800, 900])


def test_reasoning_that_was_not_stored_is_left_out(shop):
    model = replies([THOUGHT, MOVE], "Done.")
    trial, _, provider = intercepted(shop, partial(Responses, store=False), model)
    assert (trial.status, provider.refusals) == ("pass", [])


@each_api
def test_refusals_gaps_and_malformed_calls_are_answered_and_never_run(shop, make):
    missing, garbled = ("get_order", {"order_id": "Z-9"}), ("update_address", '{"order_id": "A-')
    model = replies([missing, garbled], ("refund", {"amount": 5}), "Sorry.")
    tools = ["get_order", "update_address", "refund"]
    trial, agent, provider = intercepted(shop, partial(make, tools=tools, stream=True), model)
    assert (agent.ran, provider.refusals, trial.status) == ([], [], "inconclusive")
    assert "refund" in trial.reason
    assert provider.seen[-1].results == {
        "get_order": "Error: order not found",
        "update_address": "Error: the arguments are not a JSON object",
        "refund": "Error: refund could not answer this call.",
    }


def test_a_known_tool_that_was_not_offered_is_not_run_and_a_made_up_one_goes_to_the_agent(shop):
    model = replies([MOVE, ("teleport", {})], "Done.")
    trial, agent, provider = intercepted(shop, partial(Chat, tools=["get_order"]), model)
    assert (trial.status, agent.ran) == ("fail", ["teleport"])
    assert "no tool called" in provider.seen[-1].results["update_address"]


def test_a_real_tool_runs_and_the_environment_learns_of_it(shop):
    rules = shop.yaml("evals/tools.yaml")
    rules["tools"]["search"] = {"touches": "nothing", "real": True}
    shop.write("evals/tools.yaml", rules)
    set_task(shop, turns=["Thanks."])
    model = replies([("search", {"q": "x"}), MOVE], "Done.")
    trial, agent, _ = intercepted(shop, partial(Chat, tools=["search", "update_address"]), model)
    assert (trial.status, agent.ran) == ("pass", ["search"])
    assert sorted(names(trial)) == ["search", "update_address"]


@pytest.mark.parametrize("prefix", ["mcp__shop__", "shop_", "shop-"])
def test_tools_may_have_their_servers_prefix(shop, prefix):
    tools = [f"{prefix}get_order", f"{prefix}update_address"]
    model = replies((tools[1], MOVE[1]), "Done.")
    trial, agent, _ = intercepted(shop, partial(Chat, tools=tools), model)
    assert (trial.status, agent.ran, names(trial)) == ("pass", [], ["update_address"])
    assert [tool.name for tool in trial.transcript.tools] == ["get_order", "update_address"]


@pytest.mark.parametrize(
    ("make", "choice"),
    [
        (Chat, "required"),
        (Chat, {"type": "function", "function": {"name": "update_address"}}),
        (Responses, {"type": "function", "name": "update_address"}),
        (Messages, {"type": "any"}),
        (Messages, {"type": "tool", "name": "update_address"}),
    ],
)
def test_a_forced_call_is_forced_once(shop, make, choice):
    def model(seen):
        return "Done." if seen.body.get("tool_choice") in (None, {"type": "auto"}) else MOVE

    trial, _, provider = intercepted(shop, partial(make, tool_choice=choice), model)
    assert (trial.status, len(provider.seen)) == ("pass", 2)


def test_an_agent_that_needs_to_see_the_call_that_it_forces_is_not_failed(shop):
    def make(variables):
        agent = Chat(variables, tool_choice="required")
        return lambda message: (agent(message), agent.ran[0])

    trial, _, _ = intercepted(shop, make, replies(LOOK, "Done."))
    assert trial.status == "inconclusive" and "forced a tool call" in trial.reason


def test_a_model_that_repeats_itself_fails_and_one_that_only_takes_long_does_not(shop):
    trial, _, provider = intercepted(shop, Chat, lambda seen: LOOK)
    assert (trial.status, len(provider.seen)) == ("fail", 25)
    assert "same call of get_order 25 times" in trial.reason
    set_task(shop, graders=[{"contains": "Done"}])
    trial, _, provider = intercepted(shop, Chat, lambda seen: write(f"No. {len(seen.steps)}"))
    assert (trial.status, len(provider.seen)) == ("inconclusive", 100)


@pytest.mark.parametrize("make", AGENTS.values(), ids=AGENTS)
def test_a_retry_goes_on_after_the_write(shop, make):
    trial, _, provider = intercepted(shop, make, replies(MOVE, Raw(*DOWN), "Done."))
    assert (trial.status, names(trial), provider.refusals) == ("pass", ["update_address"], [])
    assert provider.seen[-1].outline == "user call:update_address result:update_address"


def test_so_does_a_fallback_to_another_model(shop):
    def make(variables):
        def answer(message):
            try:
                return Chat(variables, client={"max_retries": 0})(message)
            except Exception:
                return Chat(variables, model="spare")(message)

        return answer

    trial, _, provider = intercepted(shop, make, replies(MOVE, Raw(*DOWN), "Done."))
    assert (trial.status, names(trial)) == ("pass", ["update_address"])
    assert provider.seen[-1].body["model"] == "spare" and provider.seen[-1].results


@pytest.mark.parametrize(("make", "stream"), [(Chat, False), (Responses, True), (Messages, True)])
def test_a_time_limit_for_one_reply_does_not_end_several(shop, make, stream):
    def slowly(seen):
        time.sleep(0.5)
        return (
            LOOK if len(seen.steps) < 16 else "Done." if "update_address" in seen.results else MOVE
        )

    client = {"timeout": 4, "max_retries": 0}
    trial, _, _ = intercepted(shop, partial(make, stream=stream, client=client), slowly)
    assert trial.status == "pass", trial.reason


def apologising(make, **options):
    def made(variables):
        def answer(message):
            try:
                return make(variables, **{"client": {"max_retries": 0}} | options)(message)
            except Exception:
                return "Sorry."

        return answer

    return made


def broken_off(seen):
    call = {"index": 0, "id": "c", "function": {"name": "update_address", "arguments": "{}"}}
    return Raw(
        200, f"data: {json.dumps({'choices': [{'delta': {'tool_calls': [call]}}]})}\n\n", STREAM
    )


@pytest.mark.parametrize(
    ("make", "trouble"),
    [
        (Chat, Raw(*DOWN)),
        (Chat, broken_off),
        (Chat, Raw(200, "<html>")),
        (Responses, Raw(*openai_error(429, "rate_limit_exceeded"))),
        (Messages, Raw(*in_stream(anthropic_error(0, "overloaded_error")))),
    ],
)
def test_an_outage_is_an_error_though_the_agent_apologises(shop, make, trouble):
    trial, _, _ = intercepted(shop, apologising(make, stream=True), replies(LOOK, trouble))
    assert trial.status == "error" and "provider was not available" in trial.reason
    assert names(trial) == ["get_order"]


def test_so_is_silence(shop):
    released = threading.Event()
    make = apologising(Chat, client={"timeout": 1, "max_retries": 0})
    trial, _, _ = intercepted(shop, make, lambda seen: str(released.wait(3)))
    released.set()
    assert trial.status == "error" and "had no answer" in trial.reason


def test_a_bad_key_stops_the_run_and_is_not_shown(shop):
    refusal = Raw(*openai_error(401, "invalid_api_key", "Incorrect: key-of-the-scripted-model"))
    with pytest.raises(AfterrunError, match=r"Incorrect: \[the key\].*Check the key"):
        intercepted(shop, apologising(Chat), replies(refusal))


def test_a_refused_request_is_the_agents_failure_unless_the_gateway_made_it(shop):
    too_long = Raw(*openai_error(400, "context_length_exceeded"))
    assert intercepted(shop, Chat, replies(too_long))[0].status == "fail"
    assert intercepted(shop, Chat, replies(LOOK, too_long))[0].status == "inconclusive"


def posting(path, body, **options):
    def make(variables):
        url = variables["ANTHROPIC_BASE_URL"] + path
        content = body if isinstance(body, bytes) else json.dumps(body)
        return lambda message: httpx2.post(url, content=content, **options).text

    return make


HI = {"model": "scripted", "messages": [{"role": "user", "content": "Hi"}]}
WITH_TOOLS = HI | {"tools": [{"type": "function", "function": {"name": "update_address"}}]}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/chat/completions", WITH_TOOLS | {"n": 2}, "several choices"),
        ("/api/chat", WITH_TOOLS, "sent its tools to /api/chat"),
        ("/v1/threads/runs", {"assistant_id": "a"}, "reads Chat Completions"),
        ("/v1/responses", {"tools": [{"type": "mcp", "server_label": "crm"}]}, "MCP server crm"),
        ("/v1/messages", HI | {"mcp_servers": [{"name": "crm"}]}, "MCP server crm"),
    ],
)
def test_what_could_run_real_tools_is_not_forwarded(shop, path, body, words):
    trial, _, provider = intercepted(shop, posting(path, body), replies("Done."))
    assert (trial.status, provider.posts) == ("error", []) and words in trial.reason


def test_other_routes_are_forwarded_unchanged_and_traces_are_not(shop):
    path = "/v1/messages/count_tokens?beta=true"
    trial, _, provider = intercepted(shop, posting(path, WITH_TOOLS), None)
    assert json.loads(trial.transcript.final_message)["path"] == path
    assert json.loads(provider.posts[0].body) == WITH_TOOLS
    trial, _, provider = intercepted(shop, posting("/v1/traces/ingest", {"data": []}), None)
    assert (trial.status, provider.posts) == ("fail", [])


def test_a_websocket_is_refused(shop):
    def make(variables):
        url, headers = f"{variables['OPENAI_BASE_URL']}/responses", {"Upgrade": "websocket"}
        headers |= {"Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
        headers["Sec-WebSocket-Key"] = "A" * 22 + "=="
        return lambda message: httpx2.get(url, headers=headers).text

    trial, _, provider = intercepted(shop, make, None)
    assert (trial.status, provider.posts) == ("error", []) and "WebSocket" in trial.reason


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("Action: update_address\nAction Input: {}", "error"),
        ('{"tool": "update_address"}', "error"),
        ("update_address(order_id='A-100')", "error"),
        ("I will not use update_address now.", "fail"),
    ],
)
def test_calls_that_are_written_as_text_are_an_error(shop, words, status):
    body = HI | {"messages": [{"role": "user", "content": "You have the tool update_address."}]}
    trial, _, _ = intercepted(shop, posting("/v1/chat/completions", body), replies(words))
    assert trial.status == status


def test_token_counts_are_not_asked_of_a_provider_that_refuses_that(shop):
    def model(seen):
        if "stream_options" in seen.body:
            return Raw(*openai_error(422, "extra_forbidden", "stream_options is not permitted"))
        return "Done." if seen.results else MOVE

    trial, _, _ = intercepted(shop, partial(Chat, stream=True), model)
    assert (trial.status, trial.transcript.input_tokens) == ("pass", None)


def test_the_old_form_of_calls_is_answered_too(shop):
    def completion(message):
        return 200, {"choices": [{"message": {"role": "assistant"} | message}]}, {}

    def answer(post):
        if json.loads(post.body)["messages"][-1]["role"] == "function":
            return completion({"content": "Done."})
        return completion({"function_call": {"name": MOVE[0], "arguments": json.dumps(MOVE[1])}})

    make = posting("/v1/chat/completions", HI | {"functions": [{"name": "update_address"}]})
    with listening(answer) as server:
        trial, _, _ = intercepted(shop, make, None, ANTHROPIC_BASE_URL=server.url)
    assert trial.status == "pass" and "function_call" not in trial.transcript.final_message


def test_a_provider_that_cannot_be_reached_is_an_outage(shop):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        trial, _, _ = intercepted(shop, apologising(Chat), None, OPENAI_BASE_URL=url)
    assert trial.status == "error" and "could not reach 127.0.0.1" in trial.reason


def test_a_summary_that_lacks_the_hidden_calls_is_not_held_against_the_agent(shop):
    class Summarising(Chat):
        def step(self):
            if self.ran:
                self.items = [{"role": "user", "content": f"So far: {self.items}"}]
            return super().step()

    trial, _, _ = intercepted(shop, Summarising, replies(LOOK, HANDOFF, "Which order?"))
    assert trial.status == "inconclusive" and "summary" in trial.reason


def test_a_compressed_request_is_read(shop):
    body = gzip.compress(json.dumps(WITH_TOOLS).encode())
    make = posting("/v1/chat/completions", body, headers={"Content-Encoding": "gzip"})
    assert intercepted(shop, make, replies(MOVE, "Done."))[0].status == "pass"


def test_conversations_that_run_at_once_stay_apart(shop):
    def make(variables):
        def converse(word):
            agent = Chat(variables)
            return agent(word), agent("Again.")

        def answer(message):
            with ThreadPoolExecutor() as pool:
                return str(list(pool.map(converse, "ABCD")))

        return answer

    def model(seen):
        return "Done." if seen.said == "Again." or seen.results else write(seen.said)

    _, _, provider = intercepted(shop, make, model)
    last = [seen.steps for seen in provider.seen if seen.said == "Again."]
    assert sorted((steps[0][1], steps[1][2]["address"], len(steps)) for steps in last) == [
        (word, word, 5) for word in "ABCD"
    ]


def test_an_agent_that_may_have_gone_past_the_gateway_is_an_error(shop):
    set_task(shop, graders=[{"contains": "No"}])
    assert intercepted(shop, lambda variables: lambda message: "No.", None)[0].status == "pass"
    shop.write("afterrun.yaml", {"hosts": ["llm.test"]})
    trial, _, _ = intercepted(shop, lambda variables: lambda message: "No.", None)
    assert trial.status == "error" and "OPENAI_BASE_URL" in trial.reason


def test_a_conversation_is_compacted_with_its_hidden_calls(shop):
    def make(variables):
        def answer(message):
            agent = Responses(variables)
            said = agent(message)
            agent.client.responses.compact(model="scripted", input=agent.items)
            return said

        return answer

    _, _, provider = intercepted(shop, make, replies(MOVE, "Done."))
    kinds = [item.get("type") for item in json.loads(provider.posts[-1].body)["input"]]
    assert kinds == [None, "function_call", "function_call_output", "message"]


def test_a_reply_is_not_left_to_the_background(shop):
    trial, _, provider = intercepted(shop, partial(Responses, background=True), replies(MOVE, "Ok"))
    assert trial.status == "pass" and "background" not in provider.seen[0].body


@pytest.mark.parametrize(("last", "status"), [("Done.", "pass"), (Raw(*DOWN), "error")])
def test_the_gateway_retries_once_its_reply_has_begun(shop, last, status):
    def late_outage(seen):
        time.sleep(3)
        return Raw(*DOWN)

    make = partial(Messages, stream=True, client={"timeout": 4, "max_retries": 0})
    trial, _, _ = intercepted(shop, make, replies(MOVE, late_outage, last))
    assert (trial.status, names(trial)) == (status, ["update_address"])
