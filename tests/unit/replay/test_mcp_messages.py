"""MCP's messages, and the commands and URLs that name a server."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp_types import _v2025_11_25, _v2026_07_28
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS

from afterrun.replay.agents.mcp.redirection import server_variables
from afterrun.replay.agents.mcp.servers import Server
from afterrun.replay.simulators.protocol import Answer
from afterrun.replay.trials import mcp_tools
from afterrun.replay.trials.mcp_tools import call_result, respond

NEW = {"_meta": {"io.modelcontextprotocol/protocolVersion": "2026-07-28"}}
IMAGE = [{"type": "text", "text": "A map"}, {"type": "image", "data": "", "mimeType": "image/png"}]
KEYS = st.sampled_from(["id", "method", "params", "name", "arguments", "_meta", *NEW["_meta"]])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["initialize", "tools/call", "server/discover"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
)


def echo(method, params):
    return call_result(Answer(params["arguments"].get("is"))) if method == "tools/call" else None


def reply_to(message):
    return respond(json.dumps(message).encode(), echo)


def result_of(method, **params):
    return reply_to({"jsonrpc": "2.0", "id": 0, "method": method, "params": params})["result"]


def test_every_version_that_the_official_package_knows_is_spoken():
    spoken = {*mcp_tools.HANDSHAKE_VERSIONS, *mcp_tools.STATELESS_VERSIONS}
    assert spoken >= set(KNOWN_PROTOCOL_VERSIONS)


@pytest.mark.parametrize(("types", "meta"), [(_v2025_11_25, {}), (_v2026_07_28, NEW)])
def test_results_fit_the_official_schemas(types, meta):
    types.ListToolsResult.model_validate(result_of("tools/list", **meta))
    types.ListPromptsResult.model_validate(result_of("prompts/list", **meta))
    for value in (None, "text", [1], {"a": 1}, [{"type": "image"}], IMAGE):
        result = result_of("tools/call", name="t", arguments={"is": value}, **meta)
        types.CallToolResult.model_validate(result)
        assert (result["content"] == value) == (value is IMAGE)


def test_a_batch_is_answered_without_its_notifications():
    batch = [{"method": "notifications/initialized"}, {"id": "a", "method": "ping"}]
    assert reply_to(batch) == [{"jsonrpc": "2.0", "id": "a", "result": {}}]
    assert reply_to(batch[:1]) is None


@given(VALUES, st.binary(max_size=20))
def test_any_message_gets_a_result_an_error_or_nothing(message, noise):
    for found in (reply_to(message), respond(noise, echo)):
        for reply in found if isinstance(found, list) else filter(None, [found]):
            assert len(reply.keys() & {"result", "error"}) == 1


@pytest.mark.parametrize(
    ("named", "started", "is_same"),
    [
        ("python server.py", "/venv/bin/python3.12 -u /app/server.py --debug", True),
        ("python -m shop.server", "/venv/bin/python -m shop.server", True),
        ("npx -y @acme/shop", "npx @acme/shop", True),
        ("./bin/shop --stdio", "/app/bin/shop", True),
        ("python server.py", "python agent.py server.py", False),
        ("python a/server.py", "python b/server.py", False),
        ("npx @acme/shop", "npx", False),
        ("bin/shop", "bin/agent", False),
    ],
)
def test_a_command_is_recognised_on_any_machine(named, started, is_same):
    assert Server(command=tuple(named.split())).is_started_by(started.split()) is is_same


def test_only_a_servers_url_is_taken_from_the_variables():
    urls = {"SHOP_MCP_URL": "https://a", "CRM": "https://b/mcp?k=1", "DOCS": "http://c:80/v1/"}
    others = {
        "MCPHERSON": "https://d",
        "MCP_MODE": "http",
        "API": "https://e/mcpx",
        "X": "http://[",
    }
    found = server_variables(urls | others | {"MCP_TOKEN": "secret"}, [Server(url="http://c/v1")])
    assert found == urls | {"MCP_TOKEN": "replaced-in-trials"}
