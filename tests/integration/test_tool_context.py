"""Marked tools that set the run's context. This process plays the trial."""

import asyncio
import json
import logging
import random
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from agents import RunContextWrapper
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId
from langgraph.prebuilt import InjectedStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command
from pydantic import BaseModel

import afterrun
from afterrun.sdk.unknowns import match
from trials import as_a_trial

BOOKING = {"code": "LL0EZ6", "seat": "14C", "price": 40, "passenger": {"name": "Ana", "vip": True}}
LOCAL = {"LL0EZ6": {"seat": "1A"}}
log = logging.getLogger(__name__)


class Passenger(BaseModel):
    name: str
    vip: bool = False


@dataclass
class Trip:
    seat: str | None = None
    price: int = 0
    passenger: Passenger | None = None
    notes: list = field(default_factory=list)
    client: object = None

    def remember(self, seat):
        self.notes.append(seat)


class NoBooking(Exception):
    pass


def production(*arguments):
    """Stands for a library that reaches production. A dry run has no `pytest` either."""
    return pytest.fail("the real tool ran", *arguments)


@pytest.fixture
def play(project, monkeypatch):
    """Call a tool whose answer was recorded, and return its result, the context and the doubt."""

    def play(body, trip=None, rules=None, extra=(), **recorded):
        call = {"tool": "book", "arguments": {"code": "LL0EZ6"}} | recorded
        task = {"recorded": {"calls": [call]}, "seed": {"bookings": {"LL0EZ6": BOOKING}}}
        trip = Trip() if trip is None else trip
        with as_a_trial(project, monkeypatch, {"tools": rules or {}}, task) as attempt:
            try:
                result = afterrun.tool(body, name="book")(RunContextWrapper(trip), "LL0EZ6", *extra)
                result = asyncio.run(result) if asyncio.iscoroutine(result) else result
            except afterrun.ToolError as refusal:
                result = refusal
        assert attempt.first_gap is None
        return result, trip, attempt.doubt and attempt.doubt[1]

    return play


def from_arguments(ctx, code):
    log.info("booking %s", code)
    production(code)
    ctx.context.seat = code[:2].lower()
    return "Done."


async def from_the_result(ctx, code):
    async with ctx.context.client.session() as session:
        booking = await session.get(code)
    if booking is None:
        return {"error": "no such booking"}
    trip = ctx.context
    trip.seat, trip.price = booking.seat, trip.price + booking["price"]
    if booking.get("passenger")["vip"]:
        trip.passenger = booking["passenger"]
    return booking


def from_a_sentence(ctx, code):
    ok, booking = production(code)
    if not ok:
        return "No booking."
    ctx.context.price += booking["price"]
    ctx.context.passenger = Passenger(name=booking["name"].upper())
    return f"{booking['name']} pays {booking['price']} euros."


def keep(trip, booking):
    trip.remember(booking.seat)


def through_helpers(ctx, code):
    booking = production(code)
    keep(ctx.context, booking)
    return json.dumps(booking.model_dump())


def from_stale_local_data(ctx, code):
    ctx.context.seat = LOCAL[code]["seat"]
    LOCAL[code]["seen"] = True
    return f"Seat {LOCAL[code]['seat']}"


def counts_refusals(ctx, code):
    try:
        ctx.context.seat = production(code)["seat"]
    except NoBooking as error:
        ctx.context.price += 1
        return f"Sorry: {error}"
    return ctx.context.seat


def leaves_early(ctx, code):
    if not production(code):
        return "No booking."
    production(code)
    ctx.context.seat = code
    return "Done."


def drawn(ctx, code):
    ctx.context.seat, ctx.context.price = f"{random.randint(1, 9)}A", random.randint(7, 7)
    return f"Seat {ctx.context.seat}"


def numbered(ctx, code):
    ctx.context.seat = production(code)
    return f"Seat {ctx.context.seat}"


def spread(ctx, code):
    booking = production(code)
    ctx.context.passenger = Passenger(**booking)
    ctx.context.price += ctx.context.passenger.vip
    return {"ok": True, **booking}


def formatted(ctx, code):
    price = production(code)
    ctx.context.notes.append(price * 2)
    return f"It costs ${price:,.2f}."


def only_reads(ctx, code):
    return [row["seat"] for row in production(ctx.context.seat, code)]


CHANGES = [
    (from_arguments, "Done.", {"seat": "ll"}),
    (from_the_result, BOOKING, {"seat": "14C", "price": 40, "passenger": BOOKING["passenger"]}),
    (from_the_result, {"error": "no such booking"}, {}),
    (from_a_sentence, "Ana Lima pays 40 euros.", {"price": 40, "passenger": {"name": "ANA LIMA"}}),
    (from_a_sentence, "No booking.", {}),
    (through_helpers, BOOKING, {"notes": ["14C"]}),
    (from_stale_local_data, "Seat 14C", {"seat": "14C"}),
    (counts_refusals, "Sorry: it has flown", {"price": 1}),
    (counts_refusals, "14C", {"seat": "14C"}),
    (leaves_early, "No booking.", {}),
    (leaves_early, "Done.", {"seat": "LL0EZ6"}),
    (counts_refusals, "12", {"seat": "12"}),
    (drawn, "Seat 12A", {"seat": "12A", "price": 7}),
    (numbered, "Seat 12", {"seat": "12"}),
    (spread, {"ok": True, "name": "Ana"}, {"passenger": {"name": "Ana"}}),
    (formatted, "It costs $1,200.50.", {"notes": [2401.0]}),
    (only_reads, ["1A", "2B", "3C"], {}),
]


@pytest.mark.parametrize(("body", "answer", "changes"), CHANGES)
def test_the_context_is_set_as_the_real_tool_would_set_it(play, body, answer, changes):
    client = object()
    result, trip, doubt = play(body, Trip(client=client), result=answer)
    if "passenger" in changes:
        changes = changes | {"passenger": Passenger(**changes["passenger"])}
    assert (result, trip, doubt) == (answer, Trip(client=client, **changes), None)
    assert LOCAL == {"LL0EZ6": {"seat": "1A"}}


def test_a_rule_may_word_its_answer_in_another_way(play):
    rules = {"book": {"reads": "bookings", "key": "code"}}
    assert play(leaves_early, rules=rules) == (BOOKING, Trip(seat="LL0EZ6"), None)


def test_a_refusal_leaves_only_what_was_set_before_it(play):
    def body(ctx, code):
        ctx.context["tried"].append(code)
        production(code)
        ctx.context["seat"] = code
        production(code)

    refusal, context, doubt = play(body, {"tried": []}, error="it has flown")
    assert (str(refusal), context, doubt) == ("it has flown", {"tried": ["LL0EZ6"]}, None)


def not_shown(ctx, code):
    ctx.context.seat, ctx.context.price = code, production(code)["price"]
    return "Done."


def decided_outside(ctx, code):
    ctx.context.seat = code
    if production(code).vip:
        ctx.context.price = 5
    return "Done."


def counted_in_a_loop(ctx, code):
    ctx.context.seat = code
    for _ in production(code):
        ctx.context.price += 1
    return "Done."


def cannot_be_followed(ctx, code):
    ctx.context.price = {"economy": 1}[production(code)]
    return "Done."


@pytest.mark.parametrize(
    "body", [not_shown, decided_outside, counted_in_a_loop, cannot_be_followed]
)
def test_a_change_that_nothing_shows_casts_doubt(play, body):
    _, trip, doubt = play(body, result="Done.")
    assert trip == (Trip() if body is cannot_be_followed else Trip(seat="LL0EZ6"))
    assert doubt.startswith("book sets price in the run's context") and "real: true" in doubt


def test_a_write_to_the_frameworks_store_casts_doubt(play):
    def body(ctx, code, store: Annotated[object, InjectedStore]):
        store.put(("trips",), code, {})
        return "Done."

    assert "book sets store" in play(body, extra=[InMemoryStore()], result="Done.")[2]


def test_a_dry_run_reaches_nothing_real(play, tmp_path):
    path, used = tmp_path / "written", []

    class Lazy:
        @property
        def __class__(self):
            path.touch()

    lazy = Lazy()

    class Client:
        def __init__(self):
            self.file = path

        @property
        def rows(self):
            self.file.touch()

    def body(ctx, code):
        import subprocess

        ctx.context.seat = code
        used.append(ctx.context.client.rows)
        with open(str(path), "w") as file:
            file.write(code)
        subprocess.run(["touch", str(path)])
        path.write_text(lazy.text)
        while not path.exists():
            pass
        return "Done."

    assert play(body, Trip(client=Client()), result="Done.")[1].seat == "LL0EZ6"
    assert not path.exists() and not used


def test_a_tool_that_reads_what_another_set_is_not_answered_from_a_recording(project, monkeypatch):
    @afterrun.tool
    def book(ctx, seat):
        production(seat)
        ctx.context.seat = seat

    @afterrun.tool
    def show(ctx):
        return f"Seat {ctx.context.seat}"

    rules = {"tools": {"book": {"touches": "nothing", "ignores": ["seat"], "returns": None}}}
    recorded = {"calls": [{"tool": "show", "arguments": {}, "result": "Seat 1A"}]}
    with as_a_trial(project, monkeypatch, rules, {"recorded": recorded}) as attempt:
        ctx = RunContextWrapper(Trip())
        book(ctx, "14C")
        assert show(ctx) == attempt.calls[-1].result == "Seat 14C"


DUMPED = {"seat": "14C", "messages": [{"type": "tool", "content": "Done.", "tool_call_id": "old"}]}


@pytest.mark.parametrize(
    ("answer", "state"),
    [
        ("Done.", {}),
        ({"update": DUMPED, "goto": []}, {"seat": "14C"}),
        (
            "Command(update={'seat': '14C', 'messages': "
            "[ToolMessage(content='Done.', tool_call_id='old')]}, goto='pay')",
            {"seat": "14C"},
        ),
    ],
)
def test_a_command_is_rebuilt_from_whatever_the_trace_kept(play, answer, state):
    def body(ctx, code, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        said = ToolMessage("Done.", tool_call_id=call_id)
        update = {"code": code, "seat": production(code)["seat"], "messages": [said]}
        return Command(update=update, goto="pay")

    command, _, doubt = play(body, extra=["c1"], result=answer)
    said = ToolMessage("Done.", tool_call_id="c1")
    assert command == Command(update={"code": "LL0EZ6", "messages": [said]} | state, goto="pay")
    assert (doubt is None) if state else ("sets seat" in doubt)


def test_a_value_is_never_cut_out_of_a_sentence_wrongly():
    draw = random.Random(0)

    def text():
        return "".join(draw.choices("ab ", k=draw.randint(0, 4)))

    shown = 0
    for _ in range(3000):
        values = [text() for _ in range(draw.randint(1, 3))]
        pattern = answer = f"x{text()}"
        for at, value in enumerate(values):
            words = text()
            pattern, answer = f"{pattern}<?{at}?>{words}", f"{answer}{value}{words}"
        found = {}
        assert match(pattern, answer, [(at,) for at in range(3)], found) is not None
        assert all(values[at] == value for (at,), value in found.items()), (pattern, answer)
        shown += len(found)
    assert shown > 2000
