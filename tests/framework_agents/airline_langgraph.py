from __future__ import annotations

import json
from typing import Annotated

import airline
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import dynamic_prompt
from langchain.tools import InjectedState, ToolRuntime, tool
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from langgraph.types import Command
from openinference.instrumentation.langchain import LangChainInstrumentor

import afterrun

LangChainInstrumentor().instrument()


class Trip(AgentState):
    flight: str
    seat: str


@tool
def update_seat(confirmation: str, seat: str, runtime: ToolRuntime) -> Command:
    """Changes the seat of a booking."""
    booking = airline.book_seat(confirmation, seat)
    said = ToolMessage(json.dumps(booking), tool_call_id=runtime.tool_call_id)
    return Command(update={"flight": booking["flight"], "seat": seat, "messages": [said]})


@tool
def boarding_pass(state: Annotated[dict, InjectedState]) -> str:
    """Shows the boarding pass."""
    return f"Seat {state.get('seat')}"


@dynamic_prompt
def instructions(request):
    return airline.PROMPT.format(flight=request.state.get("flight"), seat=request.state.get("seat"))


model, tools = ChatOpenAI(model="scripted"), [update_seat, boarding_pass]
graph = create_agent(model, tools, middleware=[instructions], state_schema=Trip)
afterrun.tool(graph)


def careless(message):
    return graph.invoke({"messages": [("user", message)]})["messages"][-1].content
