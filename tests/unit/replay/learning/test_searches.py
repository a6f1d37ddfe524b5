"""Searches, counts and series over data that a task knows only in part."""

import random
from collections import Counter

import pytest
from catalogue import Catalogue, day

from afterrun.model.transcript import ToolDefinition
from afterrun.replay.simulators.protocol import CallContext
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.learning.learn import learn
from afterrun.replay.simulators.records.rules import Rule, Rules, Table, save_rules
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.registry import load_rules
from recorded import after, call

TALKS = [
    {"id": f"T-{n}00", "topic": topic, "on": day(n), "status": "open" if n % 3 else "closed"}
    for n, topic in enumerate(["Tea", "Green tea", "Jam", "Tea", "Rye", "Jam", "Tea", "Figs"], 1)
]
RANGE = ["record.on >= args.since", "record.on <= args.until"]


def learned(*conversations, tools=()):
    return learn([Conversation(list(calls), tools=list(tools)) for calls in conversations], Rules())


def written(**parts):
    rule = Rule.model_validate({"lists": "talks", "sorted_by": "on"} | parts)
    drop = Rule.model_validate({"deletes": "talks", "key": "id", "returns": "Deleted."})
    return Rules({"search_talks": rule, "drop": drop}, {"talks": Table(key=["id"])})


def talks(first, last, limit=None):
    return call("search_talks", TALKS[first - 1 : last][:limit], since=day(first), until=day(last))


def is_exact(env, real):
    """Return whether the answer is exact. It must never be wrong."""
    kind = fidelity(env.call(real.name, real.arguments), real)
    assert kind != "wrong"
    return kind == "exact"


@pytest.mark.parametrize(("stored", "least_exact"), [(3, 0.1), (20, 0.3)])
def test_searches_of_many_kinds_are_seldom_wrong(stored, least_exact):
    answers = Counter()
    for seed in range(100, 110):
        service, draw = Catalogue(seed), random.Random(seed)
        rules = learned(*(service.copy().converse(draw, 3, filters=0.3) for _ in range(stored)))
        for _ in range(3):
            env = after(rules, *service.copy().converse(draw, 8, filters=0.08, writes=0))
            for real in service.copy().converse(draw, 8, filters=0.35, writes=0.15):
                answer = env.call(real.name, real.arguments)
                answers.update([fidelity(answer, real)] * (real.name == "searchLots"))
    assert answers["wrong"] <= 0.02 * answers.total()
    assert answers["exact"] >= least_exact * answers.total()


def test_ranges_that_meet_cover_a_longer_one_but_a_hole_does_not():
    env = after(written(where=RANGE), talks(1, 3), talks(3, 5), talks(7, 8))
    assert is_exact(env, talks(2, 5))
    assert not is_exact(env, talks(2, 8))


def test_a_cut_result_covers_only_what_comes_before_the_cut():
    env = after(written(where=RANGE, limit=3), talks(1, 8, limit=3))
    assert is_exact(env, talks(1, 2))
    assert is_exact(env, talks(1, 6, limit=3))
    assert not is_exact(env, talks(2, 6, limit=3))
    env.call("drop", {"id": "T-100"})
    assert not is_exact(env, call("search_talks", TALKS[1:4], since=day(1), until=day(8)))


def test_a_bound_in_another_form_is_not_compared_as_text():
    env = after(written(where=RANGE), talks(1, 8))
    assert not is_exact(
        env, call("search_talks", TALKS[1:3], since=f"{day(2)}T00:00", until=day(3))
    )


def test_a_reading_that_the_calls_leave_open_counts_only_where_it_matters():
    def about(topic, *numbers):
        return call("search_talks", [TALKS[n - 1] for n in numbers], topic=topic)

    everything = call("search_talks", TALKS)
    unsure = after(learned([everything, about("Jam", 3, 6)]), everything)
    assert is_exact(unsure, about("Rye", 5))
    assert not is_exact(unsure, about("Tea", 1, 4, 7))
    shown = after(learned([everything, about("Tea", 1, 4, 7)]), everything)
    assert is_exact(shown, about("Green"))


def test_a_declared_default_is_a_filter_and_an_unused_argument_is_a_guess():
    properties = {"status": {"default": "open"}, "topic": {}}
    declared = ToolDefinition("search_talks", "", {"properties": properties})
    usual = call("search_talks", [one for one in TALKS if one["status"] == "open"])
    closed = call("search_talks", [TALKS[2], TALKS[5]], status="closed")
    env = after(learned([usual], [closed], tools=[declared]), usual)
    assert is_exact(env, call("search_talks", usual.result, status="open"))
    assert not is_exact(env, closed)
    answer = env.call("search_talks", {"topic": "Rye"})
    assert answer.result == [TALKS[4]] and answer.estimated


def test_a_limit_may_keep_the_end_of_a_list():
    whole = call("list_talks", TALKS, n=50)
    env = after(learned([whole, call("list_talks", TALKS[-3:], n=3)]), whole)
    assert is_exact(env, call("list_talks", TALKS[-2:], n=2))


@pytest.mark.parametrize("in_both", [0, 1], ids=["two tables", "one table"])
def test_a_new_record_is_not_put_in_a_list_that_selects_in_an_unknown_way(in_both):
    past = call("list_past_talks", TALKS[: 4 + in_both])
    planned = call("list_planned_talks", TALKS[4:])
    new = {"topic": "Oats", "on": day(9), "status": "open"}
    made = call("create_talk", {"id": "T-900"} | new, **new)
    env = after(learned([past, planned, made], [past, planned]), past, planned)
    assert env.call("create_talk", new).source != "gap"
    assert not is_exact(env, past)
    assert not is_exact(env, call(planned.name, [*planned.result, made.result]))


@pytest.mark.parametrize("shown", [lambda name, value: {name: value}, lambda name, value: value])
def test_an_argument_chooses_the_field(shown, tmp_path):
    def field(number, name):
        talk = TALKS[number]
        return call("get_talk_field", shown(name, talk[name]), talk_id=talk["id"], field=name)

    listed = call("list_talks", TALKS)
    save_rules(tmp_path / "tools.yaml", learned([listed, field(0, "topic"), field(2, "on")]))
    rules = load_rules(tmp_path / "tools.yaml")
    assert is_exact(after(rules, listed), field(5, "status"))
    env = after(rules, field(1, "topic"))
    assert is_exact(env, field(1, "topic"))
    for name in ("status", "colour"):
        assert env.call("get_talk_field", {"talk_id": "T-200", "field": name}).source == "gap"


def test_a_count_follows_the_list_that_it_counts():
    def both(first, last):
        listed = talks(first, last)
        return [listed, call("count_talks", {"total": len(listed.result)}, **listed.arguments)]

    dropping = [talks(1, 2), call("delete_talk", "Talk deleted.", id="T-100")]
    rules = learned(both(1, 3), both(2, 8), both(4, 5), dropping)
    env = after(rules, talks(1, 6))
    assert is_exact(env, both(2, 5)[1])
    assert not is_exact(env, both(5, 8)[1])
    env.call("delete_talk", {"id": "T-300"})
    assert is_exact(env, call("count_talks", {"total": 3}, since=day(2), until=day(5)))


def sales(first, last, value=lambda n, first: n * n, shop="north", stop=1):
    days = {day(n): value(n, first) for n in range(first, last + stop) if n != 6}
    return call("get_sales", days, shop=shop, begin=day(first), finish=day(last))


@pytest.mark.parametrize("stop", [0, 1], ids=["without the last day", "with it"])
def test_a_series_is_pieced_together(stop):
    rules = learned(*([sales(n, n + 5, stop=stop)] for n in range(1, 5)))
    env = after(rules, sales(1, 5, stop=stop), sales(5, 9, stop=stop))
    assert is_exact(env, sales(3, 8, stop=stop))
    assert not is_exact(env, sales(3, 8, shop="south", stop=stop))
    assert "covers 2031-03-" in env.call("get_sales", sales(8, 12).arguments).error
    assert env.call("get_sales", sales(3, 8).arguments | {"begin": "May"}).source == "gap"
    assert env.outcome.changes == []


def test_a_running_total_is_no_series():
    rules = learned(*([sales(n, n + 5, lambda at, first: at - first)] for n in range(1, 5)))
    assert rules["get_sales"].series is None


def test_what_differs_by_user_is_not_shared():
    def of(user, own):
        calls = [call("search_talks", own, since=day(1), until=day(8 + user)), sales(1, 4 + user)]
        return Conversation(calls, CallContext({"user_id": f"u{user}"}))

    same = learn([of(user, TALKS) for user in range(4)], Rules())
    apart = learn([of(user, TALKS[2 * user : 2 * user + 2]) for user in range(4)], Rules())
    assert same["search_talks"].shared and same["get_sales"].shared
    assert not apart["search_talks"].shared


@pytest.mark.parametrize("visits", [[3, 3, 3], [20, 1, 1]])
@pytest.mark.parametrize("has_public", [False, True])
def test_unnamed_customers_who_come_back_share_nothing(visits, has_public):
    def of(at):
        return [call("search_talks", [TALKS[at]], topic=TALKS[at]["topic"], on=TALKS[at]["on"])]

    own = [of(at) + of(7) * has_public for at, count in enumerate(visits) for _ in range(count)]
    rule = learned(*own)["search_talks"]
    assert rule.lists and not rule.shared


@pytest.mark.parametrize("reply", [str, lambda name: {"id": name}])
def test_a_thing_that_is_named_after_its_arguments_is_a_record(reply):
    def chart(of, kind):
        return call("create_chart", reply(f"out/{of}_{kind}.png"), of=of, kind=kind)

    rules = learned([chart("sales", "bar")], [chart("costs", "line")], [chart("rent", "pie")])
    one, other = after(rules), after(rules)
    assert is_exact(one, chart("rent", "bar"))
    other.call("create_chart", {"of": "rent", "kind": "pie"})
    assert one.outcome.same_as(other.outcome) is False


def test_ids_that_were_always_given_in_order_may_be_sorted_by_the_tool():
    def verdict(seen):
        talk = TALKS[0] | {"guests": []}
        read = call("get_talk", talk, id="T-100")
        rules = learned(
            [read, call("set_guests", talk | {"guests": seen}, id="T-100", guests=seen)]
        )
        one, other = after(rules, read), after(rules, read)
        one.call("set_guests", {"id": "T-100", "guests": ["G-3", "G-4"]})
        other.call("set_guests", {"id": "T-100", "guests": ["G-4", "G-3"]})
        return one.outcome.same_as(other.outcome)

    assert verdict(["G-1", "G-2"]) is None
    assert verdict(["G-2", "G-1"]) is False
