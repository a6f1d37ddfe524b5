"""The evidence that a tool with no mark sets the run's context, and the doubt that it casts."""

import pytest

from afterrun import load_task
from afterrun.replay.agents.context_tools import doubt_lost_context, only_sets_context
from afterrun.replay.agents.tool_source import read_tool_source
from afterrun.replay.trials.attempt import Attempt
from helpers import asks, assembled, chat, returns, said, span, tool_span

PYTHON = """
@function_tool(name_override="plain")
async def update_seat(context: RunContextWrapper[Trip], seat: str) -> str:
    context.context.seat = seat.strip().upper()
    assert context.context.flight is not None, "no flight"
    return f"Seat {seat}"

@agent.tool
def writes_too(ctx: RunContext[Trip], seat: str):
    trip = ctx.deps
    trip.seats.append(backend.book(seat))

@agent.tool
def by_helper(ctx: RunContext[Trip], seat: str):
    remember(seat, ctx.deps)

def remember(seat, trip):
    trip.seat = seat

@agent.tool
def deep(ctx: RunContext[Trip], seat: str):
    ctx.deps.redis["seat"] = seat

@audited
@agent.tool
def decorated(ctx: RunContext[Trip], seat: str):
    ctx.deps.seat = seat

@tool
def command(seat: str, runtime: ToolRuntime) -> Command:
    said = ToolMessage("Done.", tool_call_id=runtime.tool_call_id)
    return Command(update={"seat": seat, "messages": [said]})

@agent.tool
def reads(ctx: RunContext[Trip], seat: str):
    booking = ctx.deps.database.find(ctx.deps.code)
    booking.seat = seat
    ctx.deps.session.add(booking)
"""
TYPESCRIPT = """
const a = tool({
  name: 'js_direct', description: "Changes a seat :)",
  execute: async ({ seat }, runContext?: RunContext<Trip>) => { runContext!.context.seat = seat; },
});
export const tools = {
  js_reads: tool({
    execute: async (_, { experimental_context: trip }) => trip.seat === "1A" || find(trip.seat),
  }),
  js_alias: tool({
    execute: async ({ seat }, options) => {
      const trip = options.experimental_context as Trip;
      trip.seats.push(seat);
    },
  }),
};
"""


@pytest.mark.parametrize(
    ("name", "sets", "may_run"),
    [
        ("plain", {"seat"}, True),
        ("command", {"seat"}, True),
        ("writes_too", {"seats"}, False),
        ("by_helper", {"seat"}, False),
        ("deep", {"seat"}, False),
        ("decorated", {"seat"}, False),
        ("reads", set(), False),
        ("js_direct", {"seat"}, False),
        ("js_alias", {"seats"}, False),
        ("js_reads", set(), False),
        ("missing", set(), False),
    ],
)
def test_the_source_shows_what_a_tool_sets(project, name, sets, may_run):
    project.write("app/tools.py", PYTHON)
    project.write("src/tools.ts", TYPESCRIPT)
    project.write("broken.py", f"def {name}(")
    project.write("node_modules/x/tools.py", f"def {name}(ctx): ctx.other = 1")
    assert read_tool_source(project.root, name).sets == sets
    assert only_sets_context(project.root, name) == may_run


def spans_with_prompts(first, second, result):
    asked, arguments = said("user", "Book it."), {"code": "LL0EZ6"}
    called = said("assistant", asks("book", arguments))
    return [
        span(1),
        span(2, chat([said("system", first), asked], asks("book", arguments))),
        span(3, tool_span("book", arguments, result)),
        span(4, chat([said("system", second), asked, called, said("tool", returns(result))], "Ok")),
    ]


SEAT = "You help with seats and bags. Be brief. The seat is {}."


@pytest.mark.parametrize(
    ("first", "second", "result", "sources"),
    [
        (SEAT.format(None), SEAT.format("14C"), "You now have 14C.", ["book"]),
        (SEAT.format(None), SEAT.format("window"), {"seat": "window"}, ["book"]),
        ("Pass it on.", "Handle booking LL0EZ6.", {}, ["book"]),
        ("Pass it on.", "Refund what is pending.", {"status": "pending"}, []),
        ("Serve LL0EZ6 at 10:01.", "Serve LL0EZ6 at 10:02.", {}, []),
        (SEAT.format("14C"), SEAT.format("14C"), {"seat": "14C"}, []),
    ],
)
def test_a_trace_shows_the_tools_that_its_prompt_read(first, second, result, sources):
    assert assembled(*spans_with_prompts(first, second, result)).prompt_sources == sources


def played(project, name, task):
    recorded = {"calls": [{"tool": name, "arguments": {}, "result": "Done."}]}
    task = task | {"input": "Hi", "recorded": recorded | task.get("recorded", {})}
    project.write("tools.py", PYTHON)
    attempt = Attempt(load_task(project.write("evals/tasks/t.yaml", task)))
    attempt.call(name, {})
    return attempt


@pytest.mark.parametrize(
    ("name", "sources", "doubt"),
    [
        ("writes_too", [], "writes_too sets seats in the run's context"),
        ("elsewhere", ["elsewhere"], "elsewhere changed the system prompt in the recorded trace"),
        ("reads", [], None),
    ],
)
def test_doubt_starts_after_the_call(project, name, sources, doubt):
    attempt = played(project, name, {"recorded": {"prompt_sources": sources}})
    doubt_lost_context(attempt, project.root)
    assert attempt.handicap == (None if sources else attempt.doubt)
    assert (attempt.doubt and (attempt.doubt[0], attempt.doubt[1].split(",")[0])) == (
        doubt and (2, doubt)
    )


def test_no_doubt_if_the_context_was_set_after_all(project):
    attempt = played(project, "writes_too", {})
    attempt.context_kept.add("writes_too")
    doubt_lost_context(attempt, project.root)
    assert attempt.doubt is None


@pytest.mark.parametrize(("seat", "is_doubted"), [("14C", True), ("unknown", False)])
def test_context_that_was_set_before_the_task_starts(project, seat, is_doubted):
    project.write("evals/harnesses/h.yaml", {"system": "h.txt"})
    project.write("evals/harnesses/h.txt", SEAT.format(seat))
    call = {"id": "c", "function": {"name": "plain", "arguments": '{"seat": "14C"}'}}
    history = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Done."},
    ]
    attempt = played(project, "reads", {"harness": "h", "history": history})
    doubt_lost_context(attempt, project.root)
    assert bool(attempt.doubt and "--turn 1" in attempt.doubt[1]) == is_doubted
