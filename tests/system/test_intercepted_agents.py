"""Agents that know nothing of Afterrun run under `intercept: model`. The model is scripted."""

import shutil
import sys
import time

import pytest

from helpers import EXAMPLE, NEW, ROOT, link_node_packages
from scripted_model import PRICES
from scripted_provider import THOUGHT, scripted_provider
from trials import LOOK, MOVED, SEED, write

MOVE = write(NEW)


@pytest.fixture
def shop(project):
    shutil.copytree(ROOT / "tests/unchanged_agents", project.root, dirs_exist_ok=True)
    project.write("evals/tools.yaml", (EXAMPLE / "evals/tools.yaml").read_text())
    return project


def run(project, agent, model, status=0, **task):
    """Run one trial, and return its transcript's row and what the model saw."""
    project.write("afterrun.yaml", {"agent": agent, "intercept": "model", "prices": PRICES})
    task = {"input": "Move A-100.", "seed": SEED, "graders": [MOVED]} | task
    project.write("evals/tasks/t.yaml", task)
    with scripted_provider(model) as provider:
        project.run("run", "-k", 1, env=provider.variables, status=status)
    assert provider.refusals == []
    [row] = project.sql("select * from transcripts")
    assert (row["llm_calls"], row["input_tokens"]) == (len(provider.seen), 900 * len(provider.seen))
    assert row["cost_usd"] == pytest.approx(0.01 * len(provider.seen))
    return row, provider.seen


def calls(project):
    return [row["name"] for row in project.sql("select name from tool_calls order by seq")]


def plain(seen):
    if seen.said == "Thanks." or "update_address" in seen.results:
        return ("final_result", {"text": "Done."}) if "final_result" in seen.tools else "Done."
    return [THOUGHT, MOVE] if seen.results else [THOUGHT, "Let me look.", LOOK]


@pytest.mark.parametrize(
    ("agent", "turns"),
    [
        ("on_pydantic_ai:typed", ["Thanks."]),
        ("on_pydantic_ai:streamed", ["Thanks."]),
        ("on_langgraph:answer", []),
        ("on_langgraph:answer", ["Thanks."]),
    ],
)
def test_an_agent_that_sends_spans_has_each_call_and_token_once(shop, agent, turns):
    row, seen = run(shop, agent, plain, turns=turns)
    assert calls(shop) == ["get_order", "update_address"]
    assert (row["final_message"], row["system_prompt"]) == ("Done.", "You help with orders.")
    assert seen[-1].outline.startswith(
        "user assistant call:get_order result:get_order call:update_address result:update_address"
    )
    assert row["service"] and row["session_id"]


def test_handoffs_and_sub_agents_run_and_their_tools_do_not(shop):
    def model(seen):
        if seen.said == "Thanks.":
            return "You are welcome."
        if seen.system == "Clerk.":
            return "Moved." if seen.results else MOVE
        if seen.system == "Orders.":
            return "Done." if "ask_clerk" in seen.results else ("ask_clerk", {"input": "Move it."})
        return [THOUGHT, LOOK, ("transfer_to_orders", {})]

    run(shop, "on_openai_agents:answer", model)
    assert calls(shop) == ["get_order", "transfer_to_orders", "ask_clerk", "update_address"]
    shutil.rmtree(shop.root / ".afterrun")
    _, seen = run(shop, "on_openai_agents:answer", model, turns=["Thanks."])
    assert seen[-1].outline == (
        "user call:get_order call:transfer_to_orders result:get_order result:transfer_to_orders "
        "call:ask_clerk result:ask_clerk assistant user"
    )


def test_a_tool_that_the_gateway_left_to_the_agent_does_not_stop_the_run(shop):
    def model(seen):
        return plain(seen) if "transfer_to_sales" in seen.results else ("transfer_to_sales", {})

    source = (shop.root / "on_pydantic_ai.py").read_text()
    handoff = "def transfer_to_sales():\n    return 'Sales here.'\n\nTOOLS = [transfer_to_sales, "
    shop.write("on_pydantic_ai.py", source.replace("TOOLS = [", handoff))
    run(shop, "on_pydantic_ai:typed", model)
    assert calls(shop) == ["transfer_to_sales", "update_address"]


def test_an_agent_with_marks_works_too(shop):
    shop.write(
        "marked.py",
        """
        import afterrun, shop
        from pydantic_ai import Agent

        look, move = map(afterrun.tool, (shop.get_order, shop.update_address))

        def answer(message):
            look("A-100")
            return Agent("openai-chat:scripted", tools=[look, move]).run_sync(message).output
        """,
    )
    run(shop, "marked:answer", plain)
    assert calls(shop) == ["get_order", "get_order", "update_address"]


@pytest.mark.parametrize("sdk", ["chat", "responses", "messages", "ai"])
def test_typescript_agents(shop, sdk):
    def model(seen):
        if seen.said == "Thanks." or "update_address" in seen.results:
            return "Done."
        return [THOUGHT, "Moving.", MOVE, ("transfer_to_billing", {})] if seen.results else LOOK

    link_node_packages(shop.root)
    shop.write("package.json", {"type": "module"})
    command = [str(shop.root / "node_modules/.bin/tsx"), "agent.ts", sdk]
    row, seen = run(shop, {"command": command}, model, turns=["Thanks."])
    assert row["final_message"] == "Done."
    assert seen[2].outline == (
        "user call:get_order result:get_order assistant call:update_address "
        "call:transfer_to_billing result:update_address result:transfer_to_billing"
    )
    assert seen[3].outline.count("call:update_address") == (sdk == "chat")


AIRLINE = """
    from agents import Agent, RunContextWrapper, Runner, function_tool
    from types import SimpleNamespace
    import shop

    @function_tool
    def get_order(context: RunContextWrapper, order_id: str) -> str:
        context.context.order = order_id
        return {result}

    def prompt(context, agent):
        return f"Order {{context.context.order}}."

    move = function_tool(shop.update_address)
    mover = Agent("Mover", instructions=prompt, tools=[move], model="scripted")
    triage = Agent("Triage", tools=[get_order], handoffs=[mover], model="scripted")

    def answer(message):
        return Runner.run_sync(triage, message, context=SimpleNamespace(order=None)).final_output
    """


# With this line first, the agent stands for one whose framework Afterrun cannot mark.
UNHOOKED = "import os; os.environ.pop('AFTERRUN_CONTEXT_TOOLS', None)"


@pytest.mark.parametrize(
    ("first", "result", "status"),
    [
        ("", "shop.look_up(order_id)", 0),
        (UNHOOKED, "'Noted.'", 0),
        (UNHOOKED, "shop.look_up(order_id)", 2),
    ],
)
def test_an_agent_whose_tool_sets_the_context_passes_or_is_not_blamed(shop, first, result, status):
    def model(seen):
        if not seen.system:
            return ("transfer_to_mover", {}) if seen.results else LOOK
        return MOVE if "A-100" in seen.system and len(seen.results) < 3 else "Done."

    shop.write("shop.py", (shop.root / "shop.py").read_text().replace("get_order", "look_up"))
    shop.write("airline.py", f"    {first}" + AIRLINE.format(result=result))
    run(shop, "airline:answer", model, status=status)
    [trial] = shop.sql("select status from trials")
    assert trial["status"] == ("inconclusive" if status else "pass")


def test_an_agent_may_ask_its_provider_as_it_is_imported(shop):
    shop.write(
        "early.py",
        """
        import openai
        from on_pydantic_ai import typed

        openai.OpenAI().embeddings.with_raw_response.create(model="scripted", input="Hi")
        """,
    )
    run(shop, "early:typed", plain)


BY_HAND = """
    import json, os, urllib.request

    def answer(message):
        tools = [{{"type": "function", "function": {{"name": "update_address"}}}}]
        messages = [{{"role": "user", "content": message}}]
        body = json.dumps({{"model": "m", "messages": messages, "tools": tools}}).encode()
        reply = json.load(urllib.request.urlopen({address} + "/chat/completions", body))
        return reply["choices"][0]["message"]["content"] or "It ran a tool for real."
    """


def write_agent(project, address, **settings):
    project.write("by_hand.py", BY_HAND.format(address=address))
    project.write("afterrun.yaml", {"agent": "by_hand:answer", "intercept": "model"} | settings)
    project.write("evals/tasks/t.yaml", {"input": "Move A-100.", "seed": SEED, "graders": [MOVED]})


@pytest.mark.skipif(sys.platform != "linux", reason="only there is an address redirected")
def test_an_address_in_the_code_leads_to_the_gateway_or_is_an_error(shop):
    with scripted_provider(plain) as provider:
        url = provider.variables["OPENAI_BASE_URL"]
        write_agent(shop, repr(url))
        shop.write(".env", f"OPENAI_BASE_URL={url}")
        shop.run("run", "-k", 1)

        provider.posts.clear()
        secure = url.replace("http:", "https:")
        write_agent(shop, repr(secure))
        shop.write(".env", f"OPENAI_BASE_URL={secure}")
        assert "OPENAI_BASE_URL" in shop.run("run", "-k", 1, status=2).stdout
        assert provider.posts == []

        write_agent(shop, repr(url), sandbox="off")
        assert "may have asked its model directly" in shop.run("run", "-k", 1, status=2).stdout


def test_a_model_that_uses_up_the_time_in_many_rounds_is_no_outage(shop):
    def model(seen):
        time.sleep(0.5)
        return write(f"No. {len(seen.steps)}")

    write_agent(shop, "os.environ['OPENAI_BASE_URL']", timeout=10)
    with scripted_provider(model) as provider:
        assert "timed out" in shop.run("run", "-k", 1, env=provider.variables, status=1).stdout
