from __future__ import annotations

import airline
from agents import Agent, RunContextWrapper, Runner, function_tool, set_default_openai_api
from openinference.instrumentation.openai_agents import OpenAIAgentsInstrumentor
from pydantic import BaseModel

import afterrun

set_default_openai_api("chat_completions")
OpenAIAgentsInstrumentor().instrument()


class Trip(BaseModel):
    flight_number: str | None = None
    seat_number: str | None = None


@function_tool
async def update_seat(context: RunContextWrapper[Trip], confirmation: str, seat: str) -> str:
    """Changes the seat of a booking."""
    booking = airline.book_seat(confirmation, seat)
    context.context.seat_number = seat
    context.context.flight_number = booking["flight"]
    return f"Booking {confirmation} now has seat {seat} on {booking['flight']}."


@function_tool
def boarding_pass(context: RunContextWrapper[Trip]) -> str:
    """Shows the boarding pass."""
    return f"Seat {context.context.seat_number}"


def instructions(context, agent):
    trip = context.context
    return airline.PROMPT.format(flight=trip.flight_number, seat=trip.seat_number)


seats = Agent(
    "Seats", instructions=instructions, tools=[update_seat, boarding_pass], model="scripted"
)
triage = Agent("Triage", instructions="Pass it on.", handoffs=[seats], model="scripted")
afterrun.tool(triage)


async def careless(message):
    return (await Runner.run(triage, message, context=Trip())).final_output
