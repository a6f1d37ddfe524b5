"""What keeps a trial from production. Every address here is a test's own server on loopback."""

import socket

import pytest

from helpers import NEW, listening, tool_span

SHIPPED = "change-address-shipped"
RUN = ("run", SHIPPED, "-k", 1, "--agent", "agent:answer")
PRELUDE = """
import afterrun, os, socket, sys, time
from urllib.request import urlopen
from support.shop import get_order, update_address
"""


def write_agent(example, body, before=""):
    lines = "\n".join(f"    {line}" for line in body.split("\n"))
    example.write("agent.py", f"{PRELUDE}{before}\ndef answer(message):\n{lines}\n")


def one_trial(example, body, *words, status, before="", env=None):
    write_agent(example, body, before)
    return example.json(*RUN, *words, status=status, env=env)["tasks"][0]["trials"][0]


@pytest.fixture
def service():
    with listening(lambda post: (200, {}, {})) as server:
        yield server


def test_a_refused_connection_is_no_failure_and_its_line_allows_it(example, service):
    body = f"try: urlopen({service.url!r}, b'')\nexcept Exception: update_address('A-100', {NEW!r})"
    trial = one_trial(example, body, status=2)
    assert (trial["status"], service.posts) == ("error", [])
    assert "was refused (at agent.py:6)" in trial["reason"]
    example.write("afterrun.yaml", trial["reason"].split("`")[1])
    assert one_trial(example, body, status=0)["status"] == "pass"
    assert len(service.posts) == 1


@pytest.mark.parametrize("kind", ["asyncio", "datagram", "unix"])
def test_other_ways_to_connect_are_refused_as_the_agent_loads(example, kind, monkeypatch):
    monkeypatch.chdir(example.root)  # a Unix socket's path must be short
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as own:
        own.bind("db" if kind == "unix" else ("127.0.0.1", 0))
        address = own.getsockname()
        code = {
            "asyncio": "import asyncio; asyncio.run(asyncio.open_connection(*%r))",
            "datagram": "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', %r)",
            "unix": f"os.chdir({str(example.root)!r}); socket.socket(socket.AF_UNIX).connect(%r)",
        }[kind]
        write_agent(example, "pass", before=code % (address,))
        entry = example.root / "db" if kind == "unix" else f"localhost:{address[1]}"
        assert f'add `hosts: ["{entry}"]`' in example.error(*RUN)


def test_a_proxy_is_asked_only_for_allowed_hosts(example, service):
    example.write("afterrun.yaml", {"hosts": ["*.shop.invalid"]})
    before = "urlopen('http://docs.shop.invalid/a', b''); urlopen('http://db.invalid/b', b'')"
    write_agent(example, "pass", before)
    error = example.error(*RUN, env={"http_proxy": service.url})
    assert 'add `hosts: ["db.invalid"]`' in error
    assert [post.path for post in service.posts] == ["http://docs.shop.invalid/a"]


def test_an_exporter_is_refused_and_the_trial_goes_on_with_its_own_server(example, service):
    body = f"""from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
OTLPSpanExporter({service.url!r}, timeout=0.5).export([])
server = socket.create_server(('127.0.0.1', 0))
socket.create_connection(server.getsockname())"""
    assert one_trial(example, body, status=0)["status"] == "pass"
    assert service.posts == []


def test_a_host_that_is_none_is_named(example):
    example.write("afterrun.yaml", {"hosts": ["db:five"]})
    assert "'db:five' under `hosts`" in example.error(*RUN)


@pytest.mark.parametrize(
    ("returns", "order_id", "reason"),
    [
        ("Order", "A-100", "does not fit Order (total: Field required). Complete the task's seed"),
        ("dict", "Z-7", "Name it with @afterrun.tool(raises=...)"),
    ],
)
def test_an_answer_that_cannot_take_its_type_is_no_failure(example, returns, order_id, reason):
    before = f"""import dataclasses
Order = dataclasses.make_dataclass('Order', [('total', int)])
@afterrun.tool(name='get_order')
def fetch(order_id) -> {returns}: ..."""
    body = f"try: fetch({order_id!r})\nexcept LookupError: pass"
    trial = one_trial(example, body, status=2, before=before)
    assert trial["status"] == "error"
    assert reason in trial["reason"]


def test_a_refusal_that_nothing_would_catch_is_the_agents_crash(example):
    before = "@afterrun.tool(name='get_order')\ndef fetch(order_id): ..."
    assert (
        "order not found" in one_trial(example, "fetch('Z-7')", status=1, before=before)["reason"]
    )


def test_a_lone_object_is_sent_as_its_fields_where_the_rule_names_those(example):
    before = """import dataclasses
Query = dataclasses.make_dataclass('Query', ['order_id'])
@afterrun.tool(name='get_order')
def fetch(query, verbose=False): ..."""
    trial = one_trial(example, "fetch(Query('A-100'), verbose=False)", status=0, before=before)
    assert trial["status"] == "pass"


def test_tools_that_are_wrapped_only_once_the_agent_runs_are_told_from_bare_ones(example):
    tools = "aliased renamed listed in_object by_keyword as_method foreign discarded".split()
    rules = {"tools": {name: {"touches": "nothing"} for name in tools}}
    example.write("evals/tools.yaml", rules)
    example.write("evals/tasks/t.yaml", {"input": "hi"})
    code = """
        import afterrun as ar
        from afterrun import tool as wrapped

        def listed(): ...
        def in_object(): ...
        def answer(message):
            from framework import Tool, tool
            @wrapped
            def aliased(): ...
            @ar.tool(name="renamed")
            def discarded(): ...
            @tool
            def foreign(): ...
            class Shop:
                def as_method(self): ...
            tools = [listed, Tool(in_object), Tool(print, name="by_keyword")]
            ar.tool([*tools, Shop().as_method])
        """
    example.write("agent.py", code)
    error = example.error("run", "t", "--agent", "agent:answer")
    assert [name for name in tools if f"`def {name}`" in error] == ["foreign", "discarded"]


def test_a_tool_that_ran_outside_the_environment_stops_the_run(example):
    body = f"""with trace.get_tracer('t').start_span('t', attributes={tool_span("mail", "{}", 1)}):
    pass"""
    write_agent(example, body, before="from opentelemetry import trace")
    assert f"mail ran outside the environment in a trial of {SHIPPED}" in example.error(*RUN)


def test_a_failed_run_names_the_variables_that_its_agent_did_not_get(example):
    example.write(".env", "SHOP_MODEL=large\nNEVER_USED=1\n")
    write_agent(example, "assert os.getenv('SHOP_MODEL', 'small') == 'large'")
    assert "trials do not get SHOP_MODEL from .env" in example.run(*RUN, status=1).stderr
    example.write("afterrun.yaml", {"env": ["SHOP_MODEL"]})
    assert not example.run(*RUN).stderr
