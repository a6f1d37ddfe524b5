"""The commands on traces of HTTP tools, from learning to twins."""

import json
from urllib.parse import urlencode

import pytest
from apis import TOKEN, Shop, envelope_client, perform, requests_of, serving, toolkit_client

import afterrun
from recorded import load
from trials import judged

ORDERS = "/api/v2/orders"


def store(project, runs):
    load(project, {n: [(c.name, c.arguments, c.result) for c in run] for n, run in runs.items()})


def test_langchains_toolkit_on_a_real_server_becomes_a_task(project, monkeypatch):
    from langchain_community.agent_toolkits.openapi.toolkit import RequestsToolkit
    from langchain_community.utilities.requests import TextRequestsWrapper

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    toolkit = RequestsToolkit(requests_wrapper=TextRequestsWrapper(), allow_dangerous_requests=True)
    tools = {tool.name: tool for tool in toolkit.get_tools()}
    with serving() as server:
        monkeypatch.setattr(Shop, "origin", server.url)

        def run(number, requests):
            server.api, calls = Shop(number), []
            for request in requests:
                name, arguments, _ = toolkit_client(server.api, *request)
                text = tools[name].invoke(arguments)
                calls.append((name, arguments, text and json.loads(text)))
            return calls

        api = Shop(50)
        wrong, right = (
            run(50, [api.look(), ("PATCH", f"{ORDERS}/{key}", {}, {"note": "fragile"})])
            for key in api.ids[:2]
        )
        load(project, {n: run(n, requests_of(Shop(n), 0)) for n in range(8)} | {50: wrong})
    [made] = project.json("promote", "run-50.", "--expect", f"orders.{api.ids[1]}.note=fragile")
    assert made["reproduced"]
    assert not any(TOKEN in path.read_text() for path in project.root.glob("evals/**/*.yaml"))
    assert judged(project, made["path"], *(call[:2] for call in wrong)).status == "fail"
    assert judged(project, made["path"], *(call[:2] for call in right)).status == "pass"


@pytest.fixture
def shop(project):
    """Store twenty runs, and a bad and a good run that cancel an order of the shop returned."""
    runs = {n: perform(Shop(n), envelope_client, requests_of(Shop(n), 0)) for n in range(20)}
    api = Shop(50)
    for number, key in enumerate(api.ids[:2], 50):
        cancel = ("POST", f"{ORDERS}/{key}/cancel", {}, None)
        runs[number] = perform(Shop(50), envelope_client, [api.look(), cancel])
    store(project, runs)
    return api


def test_tools_check_reports_the_real_tool(project, shop):
    learned = {one["tool"]: one for one in project.json("tools", "learn")}
    assert learned["call_api.cancel_order"]["sets"] == {"status": "cancelled"}
    assert {one["change"] for one in project.json("tools", "learn")} == {"same"}
    [check] = project.json("tools", "check")
    assert (check["tool"], check["wrong"]) == ("call_api", 0) and check["gap"] < 1 / 3


def test_a_reference_and_a_twin_hold_real_calls(project, shop):
    [made] = project.json("promote", "run-50.", "--like", "run-51.", "--name", "t", "--raw")
    assert made["reproduced"] and TOKEN not in (project.root / "evals/tasks/t.yaml").read_text()
    assert afterrun.load_task(made["path"]).tool_names == {"call_api"}
    project.run("check")
    key = shop.ids[1]
    project.run("twin", "t", "--set", f"orders.{key}.status=shipped", "--name", "u")
    flags = ("--set", f"orders.{key}.note=old", "--expect", f"orders.{key}.note=birch")
    project.run("twin", "t", *flags, "--name", "v")
    [*_, last] = project.yaml("evals/tasks/v.yaml")["reference"]["calls"]
    assert (last["call_api"]["method"], last["call_api"]["json"]) == ("PATCH", {"note": "birch"})


def test_a_record_is_borrowed_from_another_trace(project, shop):
    note = ("PATCH", f"{ORDERS}/{shop.ids[2]}", {}, {"note": "x"})
    [read] = perform(shop, envelope_client, [("GET", note[1], {}, None)])
    store(project, {60: perform(shop, envelope_client, [note])})
    [made] = project.json("promote", "run-60.", "--raw")
    answer = afterrun.load_task(made["path"]).environment().call(read.name, read.arguments)
    assert answer.result["data"] == read.result["data"]


def test_stand_ins_reach_into_urls_and_credentials_leave_every_part(project):
    def run(n):
        user = {"id": 4000 + n, "email": f"ana{n}+x@mail.test", "full_name": "Ana Souza Lima"}
        query = urlencode({"email": user["email"], "full_name": user["full_name"]})
        asked = {"method": "GET", "url": f"https://bob:hunter2pw@a.example/users?{query}"}
        asked["headers"] = {"X-Shop-Key": "k7", "Cookie": "sid=q8w7e6r5t4"}
        login = {"method": "POST", "url": "https://a.example/login?token=0123456789abcdefgh"}
        return [
            ("http", asked, {"status": 200, "body": [user]}),
            ("http", login, {"status": 200, "body": {"ok": True}}),
        ]

    load(project, {n: run(n) for n in range(3)})
    [made] = project.json("promote", "run-1.")
    written = "".join(path.read_text() for path in project.root.glob("evals/**/*.yaml"))
    for private in ("ana1", "Souza", "hunter2pw", "k7", "q8w7e6r5t4", "0123456789abcdefgh"):
        assert private not in written
    task = afterrun.load_task(made["path"])
    environment = task.environment()
    found = environment.call("http", task.recorded_calls[0].arguments).result["body"]
    assert [user["id"] for user in found] == [4001]
    assert urlencode({"email": found[0]["email"]}) in task.recorded_calls[0].arguments["url"]
    assert environment.call(*run(1)[1][:2]).source == "recorded"


def test_credentials_leave_bodies_and_the_paths_of_webhooks(project):
    secrets = ["s3cr3tvalue", "hunter2", "tkZr81Qw7Lp0", "XyZabcDEFghiJKLmnoPQRstu"]
    login = {"client_secret": secrets[0], "user": {"password": secrets[1]}, "signature": "Ana"}
    requests = [
        ("https://a.example/oauth/token", login, {"access_token": secrets[2]}),
        ("https://a.example/oauth/token", f"client_secret={secrets[0]}x", {}),
        (f"https://hooks.a.example/services/T01/B02/{secrets[3]}", {"text": "Done"}, "ok"),
    ]
    run = [
        ("http", {"method": "POST", "url": url, "body": body}, {"status": 200, "body": reply})
        for url, body, reply in requests
    ]
    load(project, {1: run})
    [made] = project.json("promote", "run-1.", "--raw")
    written = "".join(path.read_text() for path in project.root.glob("evals/**/*.yaml"))
    assert [secret for secret in secrets if secret in written] == [] and "Ana" in written
    environment = afterrun.load_task(made["path"]).environment()
    assert [environment.call(*one[:2]).source for one in run] == ["recorded"] * 3
