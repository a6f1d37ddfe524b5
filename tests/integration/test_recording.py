"""`afterrun run --record`, against a Python backend and real MCP servers."""

import socket
import subprocess
import sys

import pytest

from helpers import eventually

AGENT = """
from support import shop

def answer(message):
    shop.update_address("A-100", "Av. Brasil, 200")
    return shop.get_order("A-101")["address"] + " / " + shop.get_order("A-100")["address"]

def writes(message):
    shop.update_address("A-101", "Av. Brasil, 200")
    return "Done."
"""
BACKEND = """
from pathlib import Path

def get_order(order_id: str):
    with Path(__file__).with_name("asked.txt").open("a") as log:
        print(order_id, file=log)
    return {"order_id": order_id, "status": "pending", "address": "Rua Azul, 7"}

def update_address(order_id, address):
    Path(__file__).with_name("written.txt").touch()

def down(name, arguments):
    raise ConnectionError("the database is not up")

def empty(name, arguments):
    raise LookupError("order not found")
"""
SERVER = """
import sys
from mcp.server import MCPServer
import backend

server = MCPServer("shop")
server.tool()(backend.get_order)
server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
"""
TASK = """
# Both orders belong to one customer.
input: Move A-100, and tell me where A-101 goes.
seed:
  orders:
    A-100: {order_id: A-100, status: pending, address: old}  # as it was
graders:
  - contains: / Av. Brasil, 200
"""
PATH = "evals/tasks/two.yaml"
RECORD = ("run", "two", "--record")


@pytest.fixture
def shop(example):
    for name, text in {"agent.py": AGENT, "backend.py": BACKEND, "server.py": SERVER}.items():
        example.write(name, text)
    example.write(PATH, TASK)
    example.write("afterrun.yaml", {"agent": "agent:answer", "record": "backend"})
    return example


def recording_from(shop, backend):
    shop.write("afterrun.yaml", {"agent": "agent:answer", "record": backend})


def test_a_read_that_was_a_gap_is_added_once_and_then_needs_no_backend(shop):
    assert "A-101 was mentioned but never seen" in shop.run("run", "two", status=2).stdout
    assert "got 1 answer from the backend" in shop.run(*RECORD, "-k", 3).stderr
    assert (shop.root / "asked.txt").read_text() == "A-101\n"
    text, task = (shop.root / PATH).read_text(), shop.yaml(PATH)
    assert "# as it was" in text and text.startswith("# Both orders")
    assert task["seed"]["orders"]["A-100"]["address"] == "old"
    assert task["seed"]["orders"]["A-101"]["status"] == "pending" and "Azul" not in text
    assert task["borrowed"] == {"run --record": ["orders.A-101"]}
    (shop.root / "backend.py").unlink()
    [recorded, *_] = shop.sql("select distinct task_version from trials where status = 'pass'")
    again = shop.json("run", "two", "-k", 1)
    assert again["gate"] == "holds"
    assert again["record"]["tasks"]["two"]["version"] == recorded["task_version"]


def test_a_write_never_reaches_the_backend(shop):
    said = shop.run(*RECORD, "-k", 1, "--agent", "agent:writes", status=2).stdout
    assert "as this call of update_address may write" in said
    assert not (shop.root / "written.txt").exists() and shop.yaml(PATH)["seed"][
        "orders"
    ].keys() == {"A-100"}


def test_an_outage_is_not_kept_but_a_missing_record_is(shop):
    recording_from(shop, "backend:down")
    assert "the database is not up" in shop.run(*RECORD, "-k", 1, status=2).stdout
    assert "recordings" not in shop.yaml(PATH)
    recording_from(shop, "backend:empty")
    shop.run(*RECORD, "-k", 1, status=1)
    assert [one["error"] for one in shop.yaml(PATH)["recordings"]] == ["order not found"]


def test_what_the_recorded_agent_wrote_does_not_become_the_seed(shop):
    moved = {"tool": "update_address", "arguments": {"order_id": "A-101", "address": "Rua Azul, 7"}}
    task = shop.yaml(PATH) | {"recorded": {"calls": [moved]}, "partial": {"orders": ["A-101"]}}
    task["seed"]["orders"]["A-101"] = {"order_id": "A-101"}
    shop.write(PATH, task)
    said = shop.run(*RECORD, "--raw", "-k", 1, status=2).stdout
    assert "as the recorded agent left it" in said and shop.yaml(PATH) == task


def test_a_stand_in_is_not_looked_up(shop):
    shop.write("agent.py", AGENT.replace("A-101", "ana.lima@mail.test"))
    shop.write(PATH, TASK.replace("A-101", "ana.lima@mail.test"))
    assert "add --raw" in shop.run(*RECORD, "-k", 1, status=2).stdout
    assert not (shop.root / "asked.txt").exists()
    shop.run(*RECORD, "--raw", "-k", 1)


def test_an_mcp_server_on_stdio_can_be_the_backend(shop):
    recording_from(shop, {"command": [sys.executable, "server.py"]})
    shop.run(*RECORD, "--raw", "-k", 1)
    assert shop.yaml(PATH)["seed"]["orders"]["A-101"]["address"] == "Rua Azul, 7"


def test_an_mcp_server_over_http_can_be_the_backend(shop):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, "server.py", str(port)], cwd=shop.root) as server:
        try:
            eventually(is_up)
            recording_from(shop, f"http://127.0.0.1:{port}/mcp")
            shop.run(*RECORD, "--raw", "-k", 1)
        finally:
            server.kill()
    assert shop.yaml(PATH)["seed"]["orders"]["A-101"]["address"] == "Rua Azul, 7"


@pytest.mark.parametrize(
    ("backend", "said"),
    [
        (None, "--record needs a backend"),
        ("nowhere", "No module named 'nowhere'"),
        ({"command": [sys.executable, "-c", "input()"]}, "did not answer as an MCP server"),
        (["backend"], "write one of MODULE"),
    ],
)
def test_a_backend_that_cannot_be_used_is_named(shop, backend, said):
    recording_from(shop, backend)
    assert said in shop.error(*RECORD)
