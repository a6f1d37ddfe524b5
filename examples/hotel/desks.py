"""The hotel's agents. The reception hands each guest to the desk that can help."""

import os
from urllib.parse import quote

import httpx2
from agents import Agent, function_tool

bookings = httpx2.Client(base_url=os.environ.get("BOOKINGS_URL", "http://127.0.0.1:8100"))


@function_tool
def get_booking(booking_id: str) -> str:
    """Look a booking up."""
    return bookings.get(f"/bookings/{quote(booking_id)}").text


@function_tool
def cancel_booking(booking_id: str) -> str:
    """Cancel a booking, and pay its price back."""
    return bookings.post(f"/bookings/{quote(booking_id)}/cancel").text


cancellations = Agent(
    name="Cancellations",
    handoff_description="Cancels bookings.",
    instructions="You cancel bookings. Ask for the booking's id, and look it up first.",
    tools=[get_booking, cancel_booking],
)
information = Agent(
    name="Information",
    handoff_description="Answers questions about a booking.",
    instructions="You answer questions about a guest's booking.",
    tools=[get_booking],
)
reception = Agent(
    name="Reception",
    instructions="You greet a hotel's guests, and hand each to the desk that can help.",
    handoffs=[cancellations, information],
)
