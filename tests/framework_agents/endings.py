"""Ends a turn in each way under one framework: `endings.py FRAMEWORK ENDING...`.

The ending is the user's message, which tells the scripted model what to do. Each turn is a trace.
"""

import asyncio
import sys
from contextlib import suppress

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

waiting = asyncio.Event()


def look_up(key: str) -> str:
    """Looks a customer up."""
    return {"ana": "Ana is on the basic plan."}[key]


async def wait() -> str:
    """Takes longer than the client waits."""
    waiting.set()
    return await asyncio.sleep(600, "late")


def pydantic_ai():
    from pydantic_ai import Agent, ApprovalRequired, DeferredToolRequests

    def refund() -> str:
        """Needs approval."""
        raise ApprovalRequired

    Agent.instrument_all()
    outputs = [str, DeferredToolRequests]
    return Agent("openai-chat:scripted", tools=[look_up, wait, refund], output_type=outputs).run


def graph():
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition
    from langgraph.types import interrupt

    def refund() -> str:
        """Needs approval."""
        return interrupt("Approve?")

    tools = [look_up, wait, refund]
    model = ChatOpenAI(model="scripted").bind_tools(tools)
    built = StateGraph(MessagesState)
    built.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    built.add_node("tools", ToolNode(tools, handle_tool_errors=False))
    built.add_edge(START, "model").add_edge("tools", "model")
    built.add_conditional_edges("model", tools_condition)
    agent = built.compile(InMemorySaver())
    return lambda message, **config: agent.ainvoke(
        {"messages": [("user", message)]},
        {"configurable": {"thread_id": message}, "recursion_limit": 6, **config},
    )


def langgraph():
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument()
    return graph()


def openai_agents():
    from agents import Agent, Runner, function_tool, set_default_openai_api
    from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

    def refund() -> str:
        """Needs approval."""
        return "refunded"

    set_default_openai_api("chat_completions")
    OpenAIAgentsInstrumentor().instrument()
    tools = [
        function_tool(look_up, failure_error_function=None),
        function_tool(wait),
        function_tool(refund, needs_approval=True),
    ]
    agent = Agent("Support", model="scripted", tools=tools)
    return lambda message: Runner.run(agent, message, max_turns=3)


async def end_in_each_way(run, endings):
    for ending in endings:
        waiting.clear()
        turn = asyncio.create_task(run(ending))
        if ending == "cancelled":
            await waiting.wait()
            turn.cancel()
        with suppress(Exception, asyncio.CancelledError):
            await turn


if __name__ == "__main__":
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)
    asyncio.run(end_in_each_way(globals()[sys.argv[1]](), sys.argv[2:]))
