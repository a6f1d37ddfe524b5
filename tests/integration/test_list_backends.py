"""Tools that take a list of keys or of records."""

import pytest
from batches import BATCHES, AllOrNothing, score
from graphs import environment, learned

from afterrun import Unknown
from helpers import call

FIRST, SECOND, THIRD = "T-7100", "T-7200", "T-7300"


def real(*steps):
    backend = AllOrNothing(7)
    return [call(tool, given, backend.call(tool, given)) for tool, given in steps]


def deleting(*ids):
    return "delete_tickets", {"ids": list(ids)}


LOOK = "get_tickets", {"ids": [FIRST, SECOND, THIRD]}


@pytest.mark.parametrize("kind", BATCHES, ids=lambda kind: kind.__name__)
def test_other_agents_get_the_real_answers_and_verdicts(kind):
    rules, counts, wrong = score(kind, range(10, 40))
    assert wrong == []
    assert counts["agrees"] >= 85 and counts["exact"] > 2 * counts["gap"]
    assert rules.translations.keys() >= {"bulk_update", "set_status", "delete_tickets"}


def test_one_call_ends_like_several():
    calls = real(LOOK, deleting(FIRST), LOOK)
    together, apart = (environment(learned([calls]), calls) for _ in range(2))
    assert together.call(*deleting(SECOND, THIRD)).result == "Deleted."
    apart.call(*deleting(THIRD)), apart.call(*deleting(SECOND))
    assert together.outcome.same_as(apart.outcome) is True
    assert [write.arguments for write in together.outcome.writes] == [{"ids": [SECOND, THIRD]}]


def test_a_partly_refused_call_is_a_gap_until_a_trace_shows_what_becomes_of_the_rest():
    calls = real(LOOK, deleting("X-1234"), deleting(FIRST), LOOK)
    simulated = environment(learned([calls]), calls)
    answer = simulated.call(*deleting(SECOND, "X-9999"))
    assert answer.source == "gap" and "on_refusal" in answer.error
    with pytest.raises(Unknown):
        _ = simulated.outcome.changes

    shown = real(LOOK, deleting(THIRD, "X-5678"), LOOK)
    simulated = environment(learned([calls, shown]), calls)
    assert simulated.call(*deleting(SECOND, "X-9999")).result == {
        "error": "ticket X-9999 not found"
    }
    assert simulated.outcome.changes == []


@pytest.mark.parametrize("ids", [[], [SECOND, SECOND], [[SECOND]], SECOND, [*map(str, range(501))]])
def test_a_list_that_does_not_fit_is_a_gap(ids):
    calls = real(LOOK, deleting(FIRST), LOOK)
    simulated = environment(learned([calls]), calls)
    assert simulated.call("delete_tickets", {"ids": ids}).source == "gap"


LINES = [{"sku": "S-100", "count": 2}, {"sku": "S-200", "count": 1}]


@pytest.mark.parametrize(
    "made",
    [
        call("create_order", {"lines": LINES}, {"order_id": "A-100", "lines": LINES}),
        call("set_labels", {"issue_id": "I-100", "labels": ["bug", "ui"]}, {"ok": True}),
        call("send_email", {"to": ["a@example.com", "b@example.com"], "body": "Hi"}, "Sent."),
        call("add_up", {"numbers": [2, 3]}, 5),
    ],
    ids=lambda made: made.name,
)
def test_a_list_that_is_one_value_is_not_split(made):
    assert learned([[made]]).translations == {}
