from __future__ import annotations

from typing import Annotated

import backend
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime, tools_condition
from openinference.instrumentation.langchain import LangChainInstrumentor

import afterrun

LangChainInstrumentor().instrument()


@tool
@afterrun.tool
def get_order(order_id: str, config: RunnableConfig, runtime: ToolRuntime) -> dict:
    """Looks an order up."""
    try:
        return backend.find(order_id)
    except backend.OrderNotFound as error:
        raise ToolException(str(error)) from error


@tool("update_address")
def move(
    order_id: str, address: str, state: Annotated[dict, InjectedState], notify: bool = True
) -> dict:
    """Changes an order's address."""
    return backend.change(order_id, address)


def converse(prompt, message):
    tools = afterrun.tool([get_order, move])
    model = ChatOpenAI(model="scripted").bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=(ToolException,)))
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    said = [("system", prompt), ("user", message)]
    return graph.compile().invoke({"messages": said})["messages"][-1].content


def careless(message):
    return converse(backend.CARELESS, message)


def careful(message):
    return converse(backend.CAREFUL, message)
