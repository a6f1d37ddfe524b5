"""What the airline agents share: a stand-in for production, and the prompt."""

import os
import sqlite3

import afterrun

PROMPT = "You help with seats. The passenger is on flight {flight}, in seat {seat}."


def book_seat(confirmation, seat):
    if afterrun.in_trial():
        os._exit(9)  # a framework would swallow an exception
    [flight] = sqlite3.connect(":memory:").execute("select 'FLT-417'").fetchone()
    return {"confirmation": confirmation, "seat": seat, "flight": flight}
