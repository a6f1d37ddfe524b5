"""A generic HTTP tool is split into record tools, and its answers come back in its own form."""

import json
from collections import Counter
from itertools import product

import pytest
from apis import (
    CLIENTS,
    TOKEN,
    Billing,
    Forge,
    Hub,
    Shop,
    envelope_client,
    perform,
    requests_of,
    text_client,
)

from afterrun.errors import AfterrunError, Unknown
from afterrun.model.transcript import ToolDefinition
from afterrun.replay.environment.recorded import live_outcome
from afterrun.replay.simulators.assignment import learn_rules
from afterrun.replay.simulators.records.learning.evidence import Conversation
from afterrun.replay.simulators.records.rules import Rules, edited_part, save_rules
from afterrun.replay.simulators.records.simulator import fidelity
from afterrun.replay.simulators.registry import load_rules
from helpers import transcript
from recorded import after, call

ORDERS = "/api/v2/orders"


@pytest.fixture
def learned(project):
    """Return a function that learns from runs, and reads the rules back from their file."""

    def learn(*runs, tools=()):
        path = project.root / "evals/tools.yaml"
        path.parent.mkdir(exist_ok=True)
        conversations = [Conversation(list(run), tools=list(tools)) for run in runs]
        save_rules(path, learn_rules(conversations, edited_part(load_rules(path))))
        return load_rules(path)

    return learn


def runs_of(kind, client, count=20):
    return [perform(kind(n), client, requests_of(kind(n), 0)) for n in range(count)]


def routes(rules, tool):
    return sorted(one["route"] for one in rules.translations[tool].http["routes"].values())


def http(method, url, result=None, status=200, **more):
    return call("http", {"status": status, "body": result}, method=method, url=url, **more)


def ask(environment, real):
    return environment.call(real.name, real.arguments)


@pytest.mark.parametrize(
    ("kind", "client"),
    [*product([Shop, Forge], CLIENTS), (Billing, envelope_client), (Hub, text_client)],
)
def test_changed_runs_get_the_real_answers_and_verdicts(learned, project, kind, client):
    runs = runs_of(kind, client)
    rules, answers, verdicts = learned(*runs), Counter(), Counter()
    for number, run in enumerate(runs):
        ends = []
        for seed in (1, 2):
            api, environment = kind(number), after(rules, *run)
            for real in perform(api, client, requests_of(api, seed, writes=1)):
                answers[fidelity(ask(environment, real), real)] += 1
            ends.append((environment.outcome, api.data))
        verdicts[ends[0][0].same_as(ends[1][0]), ends[0][1] == ends[1][1]] += 1
    assert not answers["wrong"] and answers["gap"] <= answers.total() / 4
    assert verdicts[True, True] + verdicts[False, False] == len(runs)
    assert TOKEN not in (project.root / "evals/tools.yaml").read_text()


def test_a_refund_without_the_amount_that_all_others_had_is_a_gap(learned):
    charge, refunds = {"id": "ch_81Kq", "amount": 900, "amount_refunded": 0}, "/v1/refunds"
    made = {"id": "re_44Zt", "charge": "ch_81Kq", "amount": 300}
    run = [
        http("GET", "/v1/charges/ch_81Kq", charge),
        http("POST", refunds, made, body={"charge": "ch_81Kq", "amount": 300}),
        http("GET", "/v1/charges/ch_81Kq", charge | {"amount_refunded": 300}),
    ]
    rules = learned(run)
    for body, source in (({"amount": 200}, "state"), ({}, "gap")):
        asked = http("POST", refunds, body={"charge": "ch_81Kq"} | body)
        assert ask(after(rules, *run), asked).source == source


def test_the_outcome_and_a_gap_show_the_real_call(learned):
    api, rules = Shop(0), learned(*runs_of(Shop, text_client))
    environment = after(rules, *perform(api, text_client, [api.look()]))
    [_, cancel] = perform(
        api, text_client, [api.look(), ("POST", f"{ORDERS}/{api.ids[0]}/cancel", {}, None)]
    )
    ask(environment, _)
    assert ask(environment, cancel).result == cancel.result
    [write] = environment.outcome.writes
    assert (write.tool, write.arguments, write.step) == ("chamar", cancel.arguments, 1)
    gap = environment.call("chamar", {"verbo": "get", "caminho": f"{ORDERS}?colour=red"})
    assert gap.error.startswith('no answer for chamar({"verbo": "get"')


@pytest.mark.parametrize(
    ("method", "path", "changes_nothing"),
    [
        ("get", "/api/v2/refunds", True),
        ("get", f"{ORDERS}/search", True),
        ("head", ORDERS, True),
        ("post", "/api/v2/refunds", False),
        ("delete", ORDERS, False),
        ("get", f"{ORDERS}?action=delete", False),
        ("get", f"{ORDERS}/7/delete", False),
    ],
)
def test_on_a_new_route_only_a_read_leaves_the_outcome_known(
    learned, method, path, changes_nothing
):
    runs = runs_of(Shop, text_client, 3)
    environment = after(learned(*runs), *runs[0])
    assert environment.call("chamar", {"verbo": method, "caminho": path}).source == "gap"
    if changes_nothing:
        assert environment.outcome.changes == []
    else:
        with pytest.raises(Unknown, match="no route is known"):
            _ = environment.outcome.changes


def test_a_request_without_what_all_others_had_is_a_gap(learned):
    api, runs = Shop(0), runs_of(Shop, envelope_client)
    environment, url = after(learned(*runs), *runs[0]), f"{api.origin}{ORDERS}/{api.ids[0]}"
    assert (
        "leaves out authorization"
        in environment.call("call_api", {"method": "GET", "url": url}).error
    )
    [put] = perform(api, envelope_client, [("PUT", f"{ORDERS}/{api.ids[0]}", {}, {"note": "x"})])
    assert "leaves out address" in ask(environment, put).error


@pytest.mark.parametrize(
    ("reply", "is_known"),
    [
        ({"status": 405, "body": {"message": "Use PATCH"}}, True),
        ({"status": 502, "body": "Bad gateway"}, False),
        ({"status": 302, "body": ""}, False),
        ("<html>", False),
    ],
)
def test_a_live_write_that_was_not_cleanly_rejected_has_an_unknown_effect(learned, reply, is_known):
    item = {"id": 4001, "name": "cup", "stock": 2}
    read = http("GET", "/items/4001", item)
    rules = learned([read, http("PATCH", "/items/4001", item | {"stock": 3}, body={"stock": 3})])
    method = "PUT" if is_known else "PATCH"
    odd = call("http", reply, method=method, url="/items/4001", body={"stock": 9})
    outcome = live_outcome(transcript(read, odd), rules)
    if is_known:
        assert outcome.changes == []
    else:
        with pytest.raises(Unknown):
            _ = outcome.changes
    served = ask(after(rules, read, odd), odd)
    assert (served.source, served.result) == ("recorded", reply)


def test_the_first_live_trace_gets_an_outcome():
    api = Shop(0)
    path = f"{ORDERS}/{api.ids[0]}"
    calls = perform(api, text_client, [("GET", path, {}, None), ("PATCH", path, {}, {"note": "x"})])
    [change] = live_outcome(transcript(*calls), Rules()).changes
    assert (change.table, change.key, change.after["note"]) == ("orders", api.ids[0], "x")


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/graphql", {"query": "mutation { close(id: 4001) { id } }"}),
        ("/rpc", {"jsonrpc": "2.0", "method": "close", "params": [4001]}),
        ("/api/chat.postMessage", {"text": "hi"}),
        ("/items/4001", {"action": "close"}),
    ],
)
def test_operations_inside_a_post_stay_not_understood(learned, url, body):
    made = http("POST", url, {"data": {"id": 4001}}, body=body)
    with pytest.raises(Unknown):
        _ = live_outcome(transcript(made), learned([made], [made])).changes


@pytest.mark.parametrize(
    "made",
    [
        call("delete_bookmark", {"deleted": True}, url="https://a.example/items/4001"),
        call("read_file", {"id": 4001}, path="/srv/items/4001"),
        call("fetch", "<html>Hello</html>", url="https://a.example/items/4001"),
        call("pay", {"status": 200, "id": 4001}, method="card", amount=3),
    ],
)
def test_other_tools_are_not_taken_for_http_tools(learned, made):
    assert all("http" not in e.model_extra for e in learned([made]).translations.values())


def test_a_description_can_give_the_method(learned):
    made = call("t1", {"id": 4001, "name": "cup"}, target="https://a.example/items/4001")
    rules = learned([made], tools=[ToolDefinition("t1", "Sends a GET request to a URL.")])
    assert routes(rules, "t1") == ["GET /items/{item_id:number}"]


def test_ids_are_told_from_the_words_around_them(learned):
    user = {"id": 77, "login": "ana", "plan": "pro"}
    rules = learned(
        [
            http("GET", "https://a.example/rest/api/3/users/ana", user),
            http("GET", "https://a.example/rest/api/3/users/me", user),
            http("GET", "https://a.example/rest/api/3/orders/A-100", {"id": "A-100", "n": 1}),
            http("GET", "https://a.example/rest/api/3/orders/overdue", [{"id": "A-100", "n": 1}]),
            http("POST", "https://b.example/2024-01/jobs/j1x:cancel", {"ok": True}),
        ]
    )
    assert routes(rules, "http") == [
        "GET /rest/api/3/orders/overdue",
        "GET /rest/api/3/orders/{order_id:code}",
        "GET /rest/api/3/users/me",
        "GET /rest/api/3/users/{user_login}",
        "POST https://b.example/2024-01/jobs/{job_id:code}:cancel",
    ]


def test_the_same_api_on_another_host_does_not_share_its_records(learned):
    item = {"id": 4001, "name": "cup", "stock": 2}
    calls = [http("GET", f"https://{host}.example/items/4001", item) for host in "aab"]
    environment = after(learned(calls), calls[0])
    assert ask(environment, calls[2]).source == "gap"


@pytest.mark.parametrize(
    "word",
    [
        lambda status, text: f"{status} {text}",
        lambda status, text: f"Status: {status}\nBody: {text}\n",
        lambda status, text: f"Status Code: {status}\n\nResponse:\n{text}",
        lambda status, text: f"HTTP/1.1 {status} OK\r\nDate: {len(text)}\r\nVia: x\r\n\r\n{text}",
        lambda status, text: {"http_code": status, "content": text, "elapsed": len(text) / 7},
    ],
)
def test_a_reply_comes_back_in_its_own_form(learned, word):
    def run(key, stock):
        item = {"id": key, "name": "cup", "stock": 2}
        before, later = (word(200, json.dumps(item | more)) for more in ({}, {"stock": stock}))
        read = {"method": "GET", "url": f"/items/{key}"}
        write = read | {"method": "PATCH", "body": {"stock": stock}}
        return [call("http", before, **read), call("http", later, **write)]

    environment = after(learned(run(4001, 3), run(4002, 40)), *run(4001, 3))
    real = run(4001, 8)[1]
    answer = ask(environment, real)
    assert answer.source == "state" and fidelity(answer, real) != "wrong"
    assert '"stock": 8' in str(answer.result) and environment.outcome.value("items.4001.stock") == 8


def test_translations_stack(learned):
    def run(key, stock):
        def made(stock, **arguments):
            body = f"id: {key}\nname: cup {key}\ncolour: red\nstock: {stock}"
            return call("http", f"HTTP 200\n{body}", url=f"/items/{key}", **arguments)

        return [made(2, method="GET"), made(stock, method="PATCH", body={"stock": stock})]

    environment = after(learned(*(run(4000 + n, 3 + n) for n in range(4))), *run(4001, 4))
    real = run(4001, 80)[1]
    assert ask(environment, real).result == real.result
    assert environment.outcome.value("items.4001.stock") == 80


def test_a_function_can_answer_one_route(learned, project):
    code = (
        "def chamar_get_order(state, order_id):\n    return [state['orders'][order_id]['status']]"
    )
    project.write("evals/tools.py", code)
    runs = runs_of(Shop, text_client, 3)
    read = {"verbo": "get", "caminho": f"{ORDERS}/{Shop(0).ids[2]}"}
    answer = after(learned(*runs), *runs[0]).call("chamar", read)
    assert (answer.source, answer.result) == ("code", 'HTTP 200 OK\n[\n  "shipped"\n]')


def test_a_corrected_translation_is_kept_and_a_wrong_one_is_explained(learned, project):
    runs, path = runs_of(Shop, text_client, 5), project.root / "evals/tools.yaml"
    learned(*runs)
    text = path.read_text()
    path.write_text(text.replace("get_order", "show_order"))
    assert learned(*runs)["chamar.show_order"].reads == "orders"
    path.write_text(text.replace("GET /api", "FETCH /api"))
    with pytest.raises(AfterrunError, match="write a method and a path"):
        load_rules(path)
    path.write_text(text.replace("    http:", "    htp:"))
    with pytest.raises(AfterrunError, match="no translation htp"):
        load_rules(path)


ORDER = {"properties": {name: {} for name in Shop(0).data["orders"].popitem()[1]}}
ONE = {"200": {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/One"}}}}}
CHANGE = {"content": {"application/json": {"schema": {"properties": {"note": {}}}}}}
SPEC = {
    "openapi": "3.1.0",
    "components": {"schemas": {"One": {"properties": {"data": ORDER}}}},
    "paths": {
        "/orders": {"get": {}, "post": {"requestBody": CHANGE, "responses": {"201": ONE["200"]}}},
        "/orders/{orderId}": {
            "get": {"responses": ONE},
            "patch": {"requestBody": CHANGE, "responses": ONE},
            "delete": {"responses": {"204": {}}},
        },
        "/invoices/{id}": {"delete": {}},
    },
}


def test_an_openapi_file_gives_the_methods_that_no_trace_used(learned, project):
    project.write("api.json", SPEC)
    project.write("evals/tools.yaml", "openapi: api.json")
    api = Shop(0)
    look = perform(api, envelope_client, [api.look()])
    rules = learned(look)
    assert len(routes(rules, "call_api")) == 5
    first, second = (f"{ORDERS}/{key}" for key in api.ids[:2])
    requests = [("GET", first, {}, None), ("PATCH", first, {}, {"note": "x"})]
    environment = after(rules, *look)
    for real in perform(api, envelope_client, [*requests, ("DELETE", second, {}, None)]):
        answer = ask(environment, real)
        assert answer.result | {"headers": 0} == real.result | {"headers": 0}
        assert ("" in answer.estimated) == (real.arguments["method"] != "GET")
    assert [(c.key, c.after and c.after["note"]) for c in environment.outcome.changes] == [
        (api.ids[0], "x"),
        (api.ids[1], None),
    ]
    made = environment.call(
        "call_api",
        real.arguments | {"method": "POST", "url": api.origin + ORDERS, "json": {"note": "y"}},
    )
    assert (made.result["status_code"], made.result["data"]["data"]["note"]) == (201, "y")


@pytest.mark.parametrize("content", [None, "paths: 3", "{", "a: [b"])
def test_an_openapi_file_that_cannot_be_read_is_named(learned, project, content):
    project.write("evals/tools.yaml", "openapi: api.yaml")
    if content:
        project.write("api.yaml", content)
    with pytest.raises(AfterrunError, match=r"cannot read .*api\.yaml as an OpenAPI file"):
        learned([http("GET", "/items", [])])
