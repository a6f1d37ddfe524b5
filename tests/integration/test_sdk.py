"""The tool mark as a distribution of its own, `afterrun_sdk`."""

import shutil
import sys

import pytest

from helpers import NEW, ROOT

PENDING = "change-address-pending"
AGENT = f"""
import dataclasses, json, sys
import afterrun_sdk

@dataclasses.dataclass
class Order:
    status: str

@afterrun_sdk.tool
def get_order(order_id: str) -> RETURNS:
    raise LookupError("order not found")

def answer(message):
    @afterrun_sdk.tool
    def update_address(order_id: str, address: str, note=None) -> dict:
        raise SystemExit("this is production")

    try:
        get_order("Z-9")
    except LookupError as refusal:
        assert isinstance(refusal, afterrun_sdk.ToolError)
    get_order("A-100")
    return json.dumps(update_address("A-100", {NEW!r}))

if __name__ == "__main__":
    print(answer(json.load(sys.stdin)["input"]))
"""


def trial(project, agent, returns, status):
    project.write("agent.py", AGENT.replace("RETURNS", returns))
    project.write("afterrun.yaml", {"agent": agent})
    return project.json("run", PENDING, "-k", 1, status=status)["tasks"][0]["trials"][0]


@pytest.fixture
def bare(example):
    """A command whose Python has the small distribution, and no other package."""
    shutil.copytree(ROOT / "afterrun/sdk", example.root / "afterrun_sdk")
    return {"command": [sys.executable, "-S", "agent.py"]}


def test_it_needs_no_other_package_in_a_trial(example, bare):
    assert trial(example, bare, "dict", 0)["status"] == "pass"


def test_a_type_that_needs_pydantic_is_an_error_without_it_and_no_failure(example, bare):
    ended = trial(example, bare, "Order", 2)
    assert ended["status"] == "error" and "Install pydantic" in ended["reason"]


@pytest.mark.parametrize("is_installed", [True, False])
def test_the_whole_package_stands_in_for_it(example, is_installed):
    if is_installed:
        shutil.copytree(ROOT / "afterrun/sdk", example.root / "afterrun_sdk")
    assert trial(example, "agent:answer", "Order", 0)["status"] == "pass"
