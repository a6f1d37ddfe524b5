"""Other traces and the rules file decide whether a stored call was refused."""

from helpers import call, conversation, request

WRITE, READ = "cancel_booking", "get_booking"


def verdicts_before_and_after(project, traces, *steps):
    project.write("afterrun.yaml", {"live": ["no_unrecovered_error"]})
    spans = [s for n, calls in enumerate(traces, 1) for s in conversation(*calls, trace=n)]
    project.load(request(*spans))
    query = "select verdict from grades order by started_at"
    before = [row["verdict"] for row in project.sql(query)]
    for step in steps:
        step()
    project.run("grade")
    return before, [row["verdict"] for row in project.sql(query)]


def booking(number, state):
    return {"booking_id": f"K-{number}0", "seat": f"{number}C", "price": number, "tila": state}


def on(number, tool, result):
    return call(tool, {"booking_id": f"K-{number}0"}, result)


def test_other_traces_show_that_a_sentence_is_a_refusal(project):
    traces = [
        [on(n, READ, booking(n, "voimassa")), on(n, WRITE, booking(n, "peruttu"))]
        for n in (1, 2, 3)
    ]
    traces.append([on(4, WRITE, "Varaus on lukittu")])
    found = verdicts_before_and_after(project, traces, lambda: project.run("tools", "learn"))
    assert found == (["pass"] * 3 + ["unknown"], ["pass"] * 3 + ["fail"])


def test_other_traces_show_that_a_sentence_is_a_success(project):
    def cancelled(n):
        return on(n, WRITE, f"Varaus K-{n}0 peruttu")

    traces = [
        [on(n, READ, booking(n, "voimassa")), cancelled(n), on(n, READ, booking(n, "cancelled"))]
        for n in (1, 2, 3)
    ]
    traces += [[cancelled(4)], [on(5, WRITE, "Varaus on lukittu")]]
    found = verdicts_before_and_after(project, traces, lambda: project.run("tools", "learn"))
    assert found == (["pass"] * 3 + ["unknown"] * 2, ["pass"] * 4 + ["unknown"])


def test_a_wording_in_the_rules_file_corrects_stored_grades_and_outlasts_learning(project):
    traces = [[on(1, WRITE, "Varaus K-10 peruttu")], [on(2, WRITE, "Varaus on lukittu")]]
    rule = {
        "returns": "Varaus $args.booking_id peruttu",
        "refuses": {"result": "Varaus on lukittu"},
    }
    assert verdicts_before_and_after(
        project,
        traces,
        lambda: project.write("evals/tools.yaml", {"tools": {WRITE: rule}}),
        lambda: project.run("tools", "learn"),
    ) == (["unknown"] * 2, ["pass", "fail"])
