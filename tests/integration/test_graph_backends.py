"""The graph simulator, against real graph backends."""

import pytest
from graphs import (
    BACKENDS,
    PEOPLE,
    Memory,
    Numbered,
    OldMemory,
    Strict,
    environment,
    learned,
    played,
    score,
)

from afterrun import AfterrunError, CallContext, Unknown
from afterrun.model.transcript import ToolCall, ToolDefinition
from afterrun.model.values import dump_json
from afterrun.replay.environment.environment import Environment
from afterrun.replay.environment.recorded import live_outcome
from afterrun.replay.simulators.graph import GRAPH
from afterrun.replay.simulators.records.rules import Rules, as_data
from afterrun.replay.simulators.registry import load_rules, make_simulators
from helpers import call, transcript

ANA, BO, CEM, DARA = PEOPLE[:4]
NODES = {
    ANA: ("person", ["Lives in Porto", "Likes tea"]),
    BO: ("person", ["Lives in Oslo"]),
    CEM: ("robot", ["Likes chess"]),
}
EDGES = [(ANA, BO, "knows"), (CEM, ANA, "manages")]
EVERYTHING = [
    ("all",),
    ("open", ANA),
    ("create", DARA, "Likes jazz"),
    ("link", DARA, (BO, "knows")),
    ("note", ANA, "Likes jazz"),
    ("forget", ANA, "Likes tea"),
    ("unlink", ANA, (BO, "knows")),
    ("search", ANA),
    ("open", BO),
    ("delete", CEM),
    ("all",),
]


def real(*intents, kind=Memory):
    backend = kind(NODES, EDGES)
    return played(backend, [backend.spell(*intent) for intent in intents])


def ask(simulated, *intent, kind=Memory):
    return simulated.call(*kind(NODES, EDGES).spell(*intent))


@pytest.fixture(scope="module")
def rules():
    return learned([real(*EVERYTHING)])


@pytest.mark.parametrize("kind", BACKENDS, ids=lambda kind: kind.__name__)
def test_other_agents_get_the_real_answers_and_verdicts(kind):
    rules, counts, wrong = score(kind, range(100, 112))
    assert wrong == []
    assert counts["agrees"] > counts["undecided"] and counts["exact"] > counts["gap"]
    written = dump_json(list(map(as_data, rules.tools.values())))
    assert not any(word in written for name in PEOPLE for word in name.split())


def test_one_conversation_shows_what_each_tool_does(rules):
    assert {tool: rule.settings["does"] for tool, rule in rules.tools.items()} == {
        "read_graph": "read_all",
        "open_nodes": "read_nodes",
        "search_nodes": "search",
        "create_entities": "add_nodes",
        "delete_entities": "remove_nodes",
        "create_relations": "add_edges",
        "delete_relations": "remove_edges",
        "add_observations": "add_facts",
        "delete_observations": "remove_facts",
    }


def test_what_the_trace_did_not_show_is_a_gap_or_estimated(rules):
    simulated = environment(rules, real(("search", ANA), ("search", DARA)))
    for intent in (("open", ANA), ("search", DARA)):
        answer = ask(simulated, *intent)
        assert (answer.result, answer.estimated) == (real(intent)[0].result, [])
    assert ask(simulated, "all").estimated == [""]
    assert ask(simulated, "search", "Oslo").source == "gap"
    assert simulated.outcome.changes == []

    gap = ask(simulated, "delete", PEOPLE[5])
    assert gap.source == "gap" and f'absent: ["{PEOPLE[5]}"]' in gap.error
    with pytest.raises(Unknown, match="was never seen"):
        _ = simulated.outcome.changes


def test_a_behaviour_that_no_call_tested_is_a_gap_if_it_decides_the_effect(rules):
    simulated = environment(rules, real(("all",)))
    removal = ask(simulated, "forget", ANA, "Likes opera")
    assert (removal.source, removal.estimated, simulated.outcome.changes) == ("state", [""], [])
    again = ask(simulated, "create", ANA, "Likes opera")
    assert again.source == "gap" and "if_exists: replace" in again.error


@pytest.mark.parametrize(("kind", "removed"), [(Memory, 3), (OldMemory, 1)])
def test_whether_edges_go_with_their_node_is_learned(kind, removed):
    rules = learned([real(*EVERYTHING, kind=kind)])
    simulated = environment(rules, real(("all",), kind=kind))
    ask(simulated, "delete", ANA, kind=kind)
    assert len(simulated.outcome.changes) == removed
    assert ask(simulated, "all").result == real(("delete", ANA), ("all",), kind=kind)[1].result


def test_an_edge_that_was_added_twice_shows_that_edges_repeat():
    again = "link", ANA, (BO, "knows")
    rules = learned([real(("all",), again, ("all",), kind=Numbered)])
    simulated = environment(rules, real(("all",), kind=Numbered))
    ask(simulated, *again, kind=Numbered)
    assert [change.key for change in simulated.outcome.changes] == ["1/knows/2/2"]


def test_a_refusal_is_learned_with_its_words():
    refused = [("create", ANA, "x"), ("link", BO, (PEOPLE[6], "knows"))]
    rules = learned([real(*EVERYTHING, *refused, kind=Strict)])
    simulated = environment(rules, real(("all",), kind=Strict))
    for intent in (("create", BO, "y"), ("link", ANA, (PEOPLE[7], "knows"))):
        answer = ask(simulated, *intent, kind=Strict)
        assert (answer.result, answer.estimated) == (real(intent, kind=Strict)[0].result, [])
        assert answer.refused
    assert simulated.outcome.changes == []


def test_one_call_with_several_items_ends_like_several_calls(rules):
    together, apart = (environment(rules, real(("all",))) for _ in range(2))
    items = [
        {"entityName": ANA, "contents": ["Rows", "Bakes"]},
        {"entityName": BO, "contents": ["Sings"]},
    ]
    answer = together.call("add_observations", {"observations": items})
    assert answer.result == Memory(NODES, EDGES).add_observations(items)
    for name, fact in ((BO, "Sings"), (ANA, "Bakes"), (ANA, "Rows")):
        ask(apart, "note", name, fact)
    assert together.outcome.same_as(apart.outcome) is True


def test_a_batch_that_may_be_refused_halfway_is_a_gap(rules):
    simulated = environment(rules, real(("all",)))
    items = [{"entityName": name, "contents": ["Rows"]} for name in (ANA, DARA)]
    assert simulated.call("add_observations", {"observations": items}).source == "gap"


def test_the_seed_undoes_a_write_that_came_before_the_first_read(rules):
    simulated = environment(rules, real(("note", ANA, "Rows"), ("open", ANA)))
    assert simulated.outcome.value(["entities", ANA, "observations"]) == NODES[ANA][1]

    # The fact may never have been there, so the old list is not known.
    simulated = environment(rules, real(("forget", ANA, "Rows"), ("open", ANA)))
    with pytest.raises(Unknown):
        simulated.outcome.value(["entities", ANA, "observations"])


def test_a_live_trace_gets_its_outcome_with_no_rules():
    calls = real(("search", ANA), ("delete", ANA), ("all",))
    changes = live_outcome(transcript(*calls), Rules()).changes
    assert [(change.table, change.key, change.after) for change in changes] == [
        ("entities", ANA, None),
        ("relations", f"{ANA}/knows/{BO}", None),
        ("relations", f"{CEM}/manages/{ANA}", None),
    ]


def test_a_change_that_no_call_explains_makes_a_live_outcome_unknown(rules):
    first, _, second = real(("open", ANA), ("note", ANA, "Rows"), ("open", ANA))
    with pytest.raises(Unknown, match="no call explains"):
        _ = live_outcome(transcript(first, second), rules).changes
    assert live_outcome(transcript(second, history=[first]), rules).changes == []


def test_edges_that_nothing_shows_to_go_with_their_node_are_unknown():
    calls = real(("all",), ("unlink", ANA, (BO, "knows")), ("delete", CEM))
    rules = learned([calls])
    bare, tidy, again = (environment(rules, calls) for _ in range(3))
    ask(tidy, "unlink", CEM, (ANA, "manages"))
    for one in (bare, tidy, again):
        ask(one, "delete", CEM)
    assert bare.outcome.value(["entities", CEM, "name"]) is None
    with pytest.raises(Unknown):
        bare.outcome.value(["relations", f"{CEM}/manages/{ANA}", "to"])
    assert bare.outcome.same_as(tidy.outcome) is None
    assert bare.outcome.same_as(again.outcome) is True
    ask(again, "unlink", CEM, (ANA, "manages"))
    assert bare.outcome.same_as(again.outcome) is None

    said = ToolDefinition("delete_entities", "Deletes entities and their relations.", {})
    described = environment(learned([calls], [said]), calls)
    ask(described, "delete", CEM)
    assert described.outcome.same_as(tidy.outcome) is True


def test_an_edge_that_comes_before_its_node_may_be_refused(rules):
    steps = [("create", DARA, "Likes jazz"), ("link", DARA, (BO, "knows"))]
    early, late = (environment(rules, real(("all",))) for _ in range(2))
    for simulated, order in ((early, steps[::-1]), (late, steps)):
        for step in order:
            ask(simulated, *step)
    assert early.outcome.same_as(late.outcome) is None


def declared(name, description, **fields):
    items = {"type": "object", "properties": {field: {"type": "string"} for field in fields}}
    schema = {"type": "object", "properties": {"relations": {"type": "array", "items": items}}}
    return ToolDefinition(name, description, schema)


def test_a_declared_tool_that_no_trace_called_acts_if_its_purpose_is_clear():
    edge = dict.fromkeys(("from", "to", "relationType"))
    tools = [
        declared("delete_relations", "Delete relations from the graph", **edge),
        declared("weigh_relations", "Ponders some relations", **edge),
    ]
    calls = real(("search", ANA))
    rules = learned([calls], tools)
    assert rules.claimed.keys() == {"search_nodes", "delete_relations"}
    simulated = environment(rules, calls)
    assert ask(simulated, "unlink", ANA, (BO, "knows")).estimated == [""]
    assert [change.key for change in simulated.outcome.changes] == [f"{ANA}/knows/{BO}"]


def test_a_tool_of_the_graph_that_is_not_explained_has_an_unknown_effect():
    merge = call("merge_entities", {"keep": ANA, "drop": BO, "how": "By name"}, "Merged.")
    rules = learned([[*real(*EVERYTHING), merge]])
    assert rules["merge_entities"].settings == {"does": "unknown"}
    simulated = environment(rules, real(("all",)))
    assert simulated.call(merge.name, merge.arguments).source == "gap"
    assert ask(simulated, "open", ANA).source == "gap"


def test_records_that_only_refer_to_each_other_are_no_graph():
    accounts = [{"id": "AC-1", "balance": 5}, {"id": "AC-2", "balance": 9}]
    transfers = [{"from": "AC-1", "to": "AC-2", "amount": 3, "date": "2026-01-02"}]
    overview = call("overview", {}, {"accounts": accounts, "transfers": transfers})
    assert learned([[overview]]).claimed == {}


def test_other_tools_beside_a_graph_are_left_to_rules():
    mail = call("send_email", {"to": ANA, "body": "Hello there, how are you?"}, "Sent.")
    order = call("get_order", {"order_id": "A-100"}, {"order_id": "A-100", "status": "new"})
    rules = learned([[*real(*EVERYTHING), mail, order]])
    assert rules["get_order"].reads == "orders" and "send_email" not in rules.claimed


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"entityNames": [{"name": ANA}]},
        {"entityNames": [ANA], "force": True},
        {"entityNames": [f"n{n}" for n in range(2001)]},
    ],
)
def test_arguments_that_the_settings_do_not_cover_are_a_gap(rules, arguments):
    simulated = environment(rules, real(("all",)))
    assert simulated.call("delete_entities", arguments).source == "gap"
    assert simulated.outcome.same_as(environment(rules, real(("all",))).outcome) is None


@pytest.mark.parametrize(
    ("seed", "said"),
    [
        ([1], "seeds.graph"),
        ({"node": {}}, "nodes"),
        ({"nodes": {"a": {"name": "b"}}}, "seeds.graph.nodes.a: its name is b"),
        ({"edges": [{"from": "a", "to": "b"}]}, "seeds.graph.edges.0: add relationType"),
    ],
)
def test_a_bad_seed_is_explained(rules, seed, said):
    with pytest.raises(AfterrunError, match=said):
        Environment(make_simulators(rules)).start({"graph": seed}, CallContext())


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ("{does: search}", "needs `query`"),
        ("{does: remove_edges, takes: {a: a}, if_absent: explode}", "one or more of skip, refuse"),
        ("{does: read_all, if_exists: skip}", "has no `if_exists`"),
        ("{does: read_all}", "has `graph` in its settings"),
    ],
)
def test_bad_settings_are_explained(tmp_path, settings, said):
    path = tmp_path / "tools.yaml"
    path.write_text(f"tools: {{look: {{simulator: graph, settings: {settings}}}}}")
    with pytest.raises(AfterrunError, match=said):
        Environment(make_simulators(load_rules(path))).start({}, CallContext())


def test_merging_seeds_adds_only_what_the_first_leaves_open(rules):
    def seed(calls):
        return make_simulators(rules)["graph"].recover_seed([], calls, CallContext())

    def started(seed):
        simulated = Environment(make_simulators(rules))
        simulated.start({"graph": seed}, CallContext())
        return simulated

    own = seed(real(("search", BO), ("search", DARA)))
    answer = ask(started(GRAPH.merge(own, seed(real(("all",))))), "all")
    assert (answer.result, answer.estimated) == (real(("all",))[0].result, [])

    later = real(("create", DARA, "x"), ("link", DARA, (BO, "knows")), ("all",))[-1:]
    merged = GRAPH.merge(own, seed(later))
    assert merged["nodes"].keys() == NODES.keys() and len(merged["edges"]) == len(EDGES)


def test_only_reads_may_go_to_a_real_backend(rules):
    settings = {tool: GRAPH.settings(**rule.settings) for tool, rule in rules.tools.items()}
    safe = {tool for tool in settings if GRAPH.only_reads(settings[tool], ToolCall(tool, {}))}
    assert safe == {"read_graph", "open_nodes", "search_nodes"}


def test_a_large_graph_is_learned_from_a_part_of_it_and_served_whole():
    nodes = NODES | {f"Person {n}": ("person", [f"Is number {n}"]) for n in range(80)}
    edges = EDGES + [(f"Person {n}", f"Person {n * 7 % 80}", "knows") for n in range(1, 80)]
    backend = Memory(nodes, edges)
    calls = played(backend, [backend.spell(*intent) for intent in EVERYTHING])
    rules = learned([calls])
    assert rules["delete_entities"].settings["edges"] == "remove"
    simulated, backend = environment(rules, calls), Memory(nodes, edges)
    for step in (backend.spell("delete", "Person 70"), backend.spell("all")):
        answer = simulated.call(*step)
        assert (answer.result, answer.estimated) == (backend.call(*step).result, [])
