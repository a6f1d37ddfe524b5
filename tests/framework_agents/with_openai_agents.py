from __future__ import annotations

import os

import backend
from agents import Agent, RunContextWrapper, Runner, function_tool, set_default_openai_api
from agents.tool_context import ToolContext
from agents.tracing.processors import default_exporter
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor

import afterrun

set_default_openai_api("chat_completions")
# The SDK's own upload stays on, and goes to the scripted provider.
default_exporter().endpoint = f"{os.environ['OPENAI_BASE_URL']}/traces/ingest"
OpenAIAgentsInstrumentor().instrument(exclusive_processor=False)


def explain(context, error):
    return f"Try another id: {error}" if isinstance(error, backend.OrderNotFound) else "It broke."


@function_tool(failure_error_function=explain)
def get_order(context: ToolContext, order_id: str) -> dict:
    """Looks an order up."""
    return backend.find(order_id)


@function_tool(name_override="update_address")
@afterrun.tool(name="update_address")
async def move(context: RunContextWrapper, order_id: str, address: str) -> dict:
    """Changes an order's address."""
    return backend.change(order_id, address)


billing = Agent("Billing", model="scripted")
support = Agent(
    "Support", model="scripted", tools=afterrun.tool([get_order, move]), handoffs=[billing]
)


async def careless(message):
    return (await Runner.run(support.clone(instructions=backend.CARELESS), message)).final_output


async def careful(message):
    return (await Runner.run(support.clone(instructions=backend.CAREFUL), message)).final_output
