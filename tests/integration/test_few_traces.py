"""What a task gains from declared tools, and from the searches of other traces."""

import json

import pytest
from catalogue import day

import afterrun
from afterrun.errors import Unknown

MEMBER = {"memberId": "M-4410", "nickname": "kit", "fines": 3, "contact": {"town": "Ely"}}
LOAN = {"loanId": "LN-7001", "memberId": "M-4410", "state": "active", "due": day(9)}
READS = [("getMember", {"memberId": "M-4410"}, MEMBER), ("getLoan", {"loanId": "LN-7001"}, LOAN)]
DECLARED = {
    "getMember": ("Gets a member.", "memberId"),
    "getLoan": ("Gets a loan.", "loanId"),
    "findMemberIdByNickname": ("Finds the id of a member.", "nickname"),
    "getOpeningHours": ("Returns the opening hours of a branch.", "branch"),
    "getNotices": ("Gets the notices, and marks them as seen.", "memberId"),
    "queryArchive": ("Query the archive.", "sql"),
    "updateMemberTown": ("Changes where a member lives.", "memberId town"),
    "cancelActiveLoan": ("Cancels an active loan. Its status goes to 'void'.", "loanId reason"),
    "closeOverdueLoan": ("Closes an overdue loan.", "loanId"),
    "frobnicateLoan": ("Frobnicates a loan.", "loanId"),
}


def store(project, conversations, declared=None):
    """Import conversations, which map an id to what the user said and the calls."""
    tools = [
        {"name": name, "description": text, "parameters": {"properties": {}}}
        for name, (text, _) in (declared or {}).items()
    ]
    for tool in tools:
        tool["parameters"]["properties"] = {name: {} for name in declared[tool["name"]][1].split()}
    lines = []
    for name, (said, calls) in conversations.items():
        messages = [{"role": "user", "content": said}]
        for tool, arguments, result in calls:
            asked = {"id": "c", "function": {"name": tool, "arguments": json.dumps(arguments)}}
            messages.append({"role": "assistant", "tool_calls": [asked]})
            messages.append({"role": "tool", "tool_call_id": "c", "content": json.dumps(result)})
        lines.append(json.dumps({"id": name, "messages": messages, "tools": tools}))
    project.run("import", project.write("runs.jsonl", "\n".join(lines)))


def promoted(project, name, *options):
    return afterrun.load_task(project.json("promote", name, *options)[0]["path"])


def test_declared_tools_that_no_trace_called(project):
    store(project, {"first": ("Cancel my loan LN-7001.", READS)}, DECLARED)
    task = promoted(project, "first", "--raw")

    env = task.environment()
    found = env.call("findMemberIdByNickname", {"nickname": "kit"})
    assert (found.result, found.estimated) == ("M-4410", [""])
    assert env.call("getOpeningHours", {"branch": "east"}).source == "gap"
    assert env.outcome.changes == []
    assert env.call("updateMemberTown", {"memberId": "M-4410", "town": "Rye"}).estimated
    read = env.call("getMember", {"memberId": "M-4410"})
    assert read.result["contact"] == {"town": "Rye"} and read.estimated

    env, again = task.environment(), task.environment()
    for one, reason in ((env, "asked"), (again, "no longer wanted")):
        answer = one.call("cancelActiveLoan", {"loanId": "LN-7001", "reason": reason})
        assert answer.result["state"] == "void" and "" in answer.estimated
    assert env.outcome.same_as(again.outcome) is True
    # The real tool may refuse, or do something else.
    assert env.outcome.same_as(task.environment().outcome) is None
    with pytest.raises(Unknown, match="only presumed"):
        assert env.outcome.changes
    for path in ("loans.LN-7001.state", "members.M-4410.fines"):
        with pytest.raises(Unknown):
            env.outcome.value(path)

    for tool, arguments in (
        ("getNotices", {"memberId": "M-4410"}),
        ("queryArchive", {"sql": "x"}),
        ("closeOverdueLoan", {"loanId": "LN-7001"}),
        ("frobnicateLoan", {"loanId": "LN-7001"}),
    ):
        env = task.environment()
        assert env.call(tool, arguments).source == "gap"
        assert env.outcome.same_as(task.environment().outcome) is None, tool


def test_calls_replace_a_presumption(project):
    store(project, {"first": ("Hello.", READS)}, DECLARED)
    assert "presumed from its declaration" in project.run("tools", "learn").stdout
    voided = LOAN | {"state": "cancelled"}
    calls = [*READS, ("cancelActiveLoan", {"loanId": "LN-7001"}, voided)]
    store(project, {"second": ("Cancel LN-7001.", calls)}, DECLARED)
    promoted(project, "second", "--raw")
    rule = project.yaml("evals/tools.yaml")["tools"]["cancelActiveLoan"]
    assert rule["sets"] == {"state": "cancelled"} and "presumed" not in rule


SHOWS = [
    {"id": f"S-{n}00", "title": ["Opera", "Circus"][n % 2], "on": day(n), "hall": "Main"}
    for n in range(1, 9)
]
GUESTS = [{"id": f"G-{n}00", "name": f"Guest {n}", "tier": "gold"} for n in range(1, 4)]


def shows(first, last, **more):
    found = [one for one in SHOWS[first - 1 : last] if more.items() <= one.items()]
    return "search_shows", {"since": day(first), "until": day(last)} | more, found


def seats(first, last):
    days = {day(n): 10 * n for n in range(first, last + 1)}
    return "get_seats_sold", {"since": day(first), "until": day(last)}, days


def test_a_task_borrows_the_searches_of_shared_data_but_no_strangers(project):
    gold = ("search_guests", {"tier": "gold"}, GUESTS)
    others = {
        f"other-{n}": ("Hello.", [shows(n, n + 3), seats(n, n + 3), gold]) for n in range(1, 6)
    }
    others["titled"] = ("Hello.", [shows(1, 8, title="Opera")])
    others["first"] = ("Hello.", [shows(1, 2)])
    private = {"id": "S-990", "title": "Circus", "on": day(9), "hall": "Private party"}
    others["once"] = ("Hello.", [("search_shows", {"since": day(9), "until": day(9)}, [private])])
    dropping = [shows(2, 2), ("delete_show", {"id": "S-200"}, "Show deleted.")]
    said = "Drop the Circus show if few seats were sold to gold guests."
    store(project, others | {"own": (said, dropping)})
    task = promoted(project, "own")
    env = task.environment()
    for tool, arguments, result in (shows(1, 7, title="Circus"), seats(2, 8)):
        answer = env.call(tool, arguments)
        assert (answer.result, answer.estimated) == (result, [])
    assert env.call(*gold[:2]).source == "gap"
    assert {*env.outcome.state} == {"shows"} and "S-990" not in task.spec.seed["shows"]
    checks = {one["tool"]: one for one in project.json("tools", "check")}
    assert checks["get_seats_sold"]["exact"] >= 0.6
    assert checks["search_shows"]["exact"] >= 0.5
    assert not any(one["wrong"] for one in checks.values())
