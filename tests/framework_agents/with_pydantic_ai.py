from __future__ import annotations

import backend
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, RunContext, Tool

import afterrun

Agent.instrument_all()


class Order(BaseModel):
    order_id: str
    status: str
    address: str


def update_address(order_id: str, address: str, notify: bool = True) -> dict:
    """Changes an order's address."""
    return backend.change(order_id, address)


agent = Agent("openai-chat:scripted", deps_type=str, tools=afterrun.tool([Tool(update_address)]))


@agent.tool
@afterrun.tool
async def get_order(ctx: RunContext[str], order_id: str) -> Order:
    """Looks an order up."""
    try:
        return Order(**backend.find(order_id))
    except backend.OrderNotFound as error:
        raise ModelRetry(str(error)) from error


async def careless(message):
    return (await agent.run(message, deps="u1", instructions=backend.CARELESS)).output


async def careful(message):
    return (await agent.run(message, deps="u1", instructions=backend.CAREFUL)).output
