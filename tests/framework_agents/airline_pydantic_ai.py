from __future__ import annotations

from dataclasses import dataclass

import airline
from pydantic_ai import Agent, RunContext

import afterrun

Agent.instrument_all()


@dataclass
class Trip:
    flight: str | None = None
    seat: str | None = None


agent = Agent("openai-chat:scripted", deps_type=Trip)
afterrun.tool(agent)


@agent.instructions
def instructions(ctx: RunContext[Trip]) -> str:
    return airline.PROMPT.format(flight=ctx.deps.flight, seat=ctx.deps.seat)


@agent.tool
def update_seat(ctx: RunContext[Trip], confirmation: str, seat: str) -> dict:
    """Changes the seat of a booking."""
    booking = airline.book_seat(confirmation, seat)
    ctx.deps.flight, ctx.deps.seat = booking["flight"], booking["seat"]
    return booking


@agent.tool
async def boarding_pass(ctx: RunContext[Trip]) -> str:
    """Shows the boarding pass."""
    return f"Seat {ctx.deps.seat}"


async def careless(message):
    return (await agent.run(message, deps=Trip())).output
