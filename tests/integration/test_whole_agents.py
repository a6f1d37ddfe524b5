"""`afterrun.tool(agent)` with real frameworks and scripted models. This process plays the trial."""

import asyncio
import json
import sqlite3
import sys

import pytest

import afterrun
from afterrun.sdk.trial import current
from helpers import listening
from scripted_model import calls, says, sent
from trials import as_a_trial

ORDER = {"order_id": "A-1", "status": "shipped"}
LOOK = {"order_id": "A-1"}
READS = {"reads": "orders", "key": "order_id", "not_found": {"error": "no such order"}}
RULES = {
    "tools": {
        **dict.fromkeys(["get_order", "shop_get_order", "track"], READS),
        "research": {"touches": "nothing", "sub_agent": True},
        "sql_db_list_tables": {"touches": "nothing", "returns": "orders"},
    }
}
QUERY = {"query": "delete from real returning id"}
TASK = {
    "seed": {"orders": {"A-1": ORDER}},
    "recordings": [{"tool": "sql_db_query", "arguments": QUERY, "result": "[('A-1',)]"}],
}
SERVER = """
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def track(order_id: str) -> str:
    return "this is production"

server.run()
"""


@pytest.fixture
def trial(project, monkeypatch):
    from agents.agent import AgentBase
    from langchain_core.tools import BaseTool
    from pydantic_ai.capabilities import CombinedCapability

    # The hooks last as long as a trial's process, which here runs other tests too.
    for kind, name in [
        *((BaseTool, "run"), (BaseTool, "arun"), (AgentBase, "get_all_tools")),
        (CombinedCapability, "wrap_tool_execute"),
    ]:
        monkeypatch.setattr(kind, name, getattr(kind, name))
    monkeypatch.setattr(current, "marks_every_tool", False)
    with as_a_trial(project, monkeypatch, RULES, TASK) as attempt:
        yield attempt
    assert attempt.first_gap is None and not attempt.doubt and not attempt.fault


@pytest.fixture
def script(monkeypatch):
    """Have the model give these replies, and return a function that lists what tools told it."""
    replies = []

    def reply(post):
        step = replies.pop(0)
        status, body, headers = says(step) if isinstance(step, str) else calls(*step)
        for call in body["choices"][0]["message"].get("tool_calls", []):
            call["id"] = f"c{len(replies)}"
        return status, body, headers

    def told():
        last = (sent(post)["messages"][-1] for post in model.posts)
        return [text_of(m["content"]) for m in last if m["role"] == "tool"]

    with listening(reply) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
        monkeypatch.setenv("OPENAI_API_KEY", "scripted")
        yield lambda *steps: replies.extend(steps) or told
    assert not replies


def text_of(content):
    return content if isinstance(content, str) else content[0]["text"]


def names(trial):
    return [call.name for call in trial.calls]


def get_order(order_id: str) -> str:
    """Looks an order up."""
    pytest.fail("the real tool ran")


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def test_openai_agents(trial, script, project):
    from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
    from agents.mcp import MCPServerStdio
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("scripted", AsyncOpenAI())
    config = RunConfig(tracing_disabled=True)
    clerk = Agent("Clerk", model=model, tools=[function_tool(get_order)])

    @function_tool
    async def ask_clerk(question: str) -> str:
        return (await Runner.run(clerk, question, run_config=config)).final_output

    desk = Agent("Desk", model=model, tools=[ask_clerk, clerk.as_tool("clerk", "Knows orders.")])
    triage = Agent("Triage", model=model, handoffs=[desk])
    assert afterrun.tool(triage) is triage
    desk.tools.append(function_tool(add))
    trial.unwrapped = ["add"]

    async def converse():
        command = {"command": sys.executable, "args": [str(project.write("shop.py", SERVER))]}
        async with MCPServerStdio(command, client_session_timeout_seconds=120) as server:
            desk.mcp_servers = [server]
            return await Runner.run(triage, "Hi", run_config=config)

    told = script(
        ("transfer_to_desk", {}),
        *(("ask_clerk", {"question": "A-1?"}), ("get_order", LOOK), "It shipped."),
        *(("clerk", {"input": "A-1?"}), ("get_order", LOOK), "Still shipped."),
        *(("track", LOOK), ("add", {"a": 1, "b": 2}), "Bye."),
    )
    assert asyncio.run(converse()).last_agent is desk
    order = json.dumps(ORDER)
    assert told()[1:] == [order, "It shipped.", order, "Still shipped.", order, "3"]
    assert names(trial) == ["get_order", "ask_clerk", "get_order", "track"]


def test_pydantic_ai(trial, script):
    from mcp.server import MCPServer
    from pydantic import BaseModel
    from pydantic_ai import Agent, FunctionToolset, RunContext
    from pydantic_ai.mcp import MCPToolset

    class Verdict(BaseModel):
        status: str

    server = MCPServer("shop")
    server.tool(name="track")(get_order)
    clerk = Agent("openai-chat:scripted", tools=[get_order])
    agent = afterrun.tool(Agent("openai-chat:scripted", output_type=Verdict))

    @agent.tool
    async def ask_clerk(ctx: RunContext, question: str) -> str:
        return (await clerk.run(question, usage=ctx.usage)).output

    told = script(
        *(("ask_clerk", {"question": "A-1?"}), ("get_order", LOOK), "It shipped."),
        *(("shop_get_order", LOOK), ("track", {"order_id": "Z-7"}), ("track", LOOK)),
        ("final_result", {"status": "shipped"}),
    )
    toolsets = [FunctionToolset([get_order]).prefixed("shop"), MCPToolset(server)]
    assert asyncio.run(agent.run("Hi", toolsets=toolsets)).output == Verdict(status="shipped")
    order = json.dumps(ORDER)
    assert told()[:3] == [order, "It shipped.", order] and told()[4] == order
    assert "no such order" in told()[3]
    assert names(trial) == ["get_order", "ask_clerk", "shop_get_order", "track", "track"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_compiled_graph(trial, script, is_async):
    from langchain.agents import create_agent
    from langchain.agents.middleware import TodoListMiddleware
    from langchain.tools import ToolRuntime, tool
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.types import Command

    model = ChatOpenAI(model="scripted")
    clerk = create_agent(model, [get_order])

    @tool
    def ask_clerk(question: str) -> str:
        """Asks the clerk."""
        return clerk.invoke({"messages": [("user", question)]})["messages"][-1].content

    @tool
    def to_desk(runtime: ToolRuntime) -> Command:
        """Hands over."""
        said = ToolMessage("Handed over.", tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], said]}
        return Command(goto="desk", graph=Command.PARENT, update=update)

    graph = StateGraph(MessagesState).add_edge(START, "triage")
    graph.add_node("triage", create_agent(model, [to_desk]), destinations=("desk",))
    graph.add_node("desk", create_agent(model, [ask_clerk], middleware=[TodoListMiddleware()]))
    compiled = afterrun.tool(graph.compile())
    told = script(
        *(("to_desk", {}), ("write_todos", {"todos": []})),
        *(("ask_clerk", {"question": "A-1?"}), ("get_order", LOOK), "It shipped.", "Bye."),
    )
    start = {"messages": [("user", "Hi")]}
    asyncio.run(compiled.ainvoke(start)) if is_async else compiled.invoke(start)
    assert told() == ["Handed over.", "Updated todo list to []", json.dumps(ORDER), "It shipped."]
    assert names(trial) == ["to_desk", "write_todos", "get_order", "ask_clerk"]


def test_a_tool_that_asks_an_agent_and_also_writes_is_answered_unless_its_rule_says_so(
    trial, tmp_path
):
    from langchain.tools import tool
    from langgraph.graph import START, MessagesState, StateGraph

    clerk = StateGraph(MessagesState).add_node("n", lambda _: {}).add_edge(START, "n").compile()

    @tool
    def track(order_id: str) -> dict:
        """Tracks an order."""
        if clerk.invoke({"messages": []})["messages"]:
            return {}
        (tmp_path / "production").touch()
        return {}

    @tool
    def research() -> bool:
        """Its rule says that it is a sub-agent, which a dry run could not show."""
        return tmp_path.exists()

    afterrun.tool(clerk)
    assert research.invoke({}) is True
    assert track.invoke(LOOK) == ORDER
    assert not (tmp_path / "production").exists()


@pytest.mark.parametrize("whole", [False, True])
def test_langchains_sql_toolkit(trial, script, tmp_path, whole):
    from langchain.agents import create_agent
    from langchain_community.agent_toolkits import SQLDatabaseToolkit
    from langchain_community.utilities import SQLDatabase
    from langchain_openai import ChatOpenAI

    database = sqlite3.connect(tmp_path / "shop.db")
    database.executescript("create table real (id); insert into real values (1)")
    model, shop = (
        ChatOpenAI(model="scripted"),
        SQLDatabase.from_uri(f"sqlite:///{tmp_path}/shop.db"),
    )
    tools = SQLDatabaseToolkit(db=shop, llm=model).get_tools()
    agent = create_agent(model, tools)
    afterrun.tool(agent if whole else tools)
    checked = [("sql_db_query_checker", QUERY), "It is fine."] if whole else []
    told = script(("sql_db_list_tables", {}), ("sql_db_query", QUERY), *checked, "Bye.")
    agent.invoke({"messages": [("user", "Hi")]})
    assert told() == ["orders", "[('A-1',)]", *checked[1:]]
    assert database.execute("select * from real").fetchall() == [(1,)]


def test_in_production_nothing_is_hooked():
    from langchain_core.tools import BaseTool
    from langgraph.graph import MessagesState, StateGraph

    run, graph = BaseTool.run, StateGraph(MessagesState)
    assert afterrun.tool(graph) is graph
    assert BaseTool.run is run and not current.marks_every_tool
    with pytest.raises(TypeError, match="for one tool, not for an agent"):
        afterrun.tool(graph, name="get_order")
