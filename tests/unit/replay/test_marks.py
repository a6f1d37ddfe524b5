"""The check before the first trial, for agents that are marked only inside a function."""

from contextlib import nullcontext

import pytest

from afterrun import AfterrunError
from afterrun.replay.agents.marks import check_marks

SOURCE = """
import afterrun
from frameworks import Agent, create_agent

shared = Agent[Deps]("model")

def get_order(order_id): ...

def make_agent():
    return create_agent(model, [get_order])

class Service:
    def __init__(self):
        self.graph = builder.compile()

async def answer(message, given: Agent = None):
    afterrun.tool(MARKED)
"""


@pytest.mark.parametrize(
    ("marked", "is_accepted"),
    [
        ("Agent('model', tools=[get_order])", True),
        ("shared", True),
        ("[shared, given]", True),
        ("make_agent()", True),
        ("Service().graph", True),
        ("make_agent", False),
        ("toolkit.get_tools()", False),
        ("shared.tools[0]", False),
    ],
)
def test_a_whole_agent_is_found_in_the_source(project, marked, is_accepted):
    file = project.write("agent.py", SOURCE.replace("MARKED", marked))
    report = {"wrapped": [], "delegations": [], "files": [str(file)]}
    report |= {"marks_every_tool": False, "takes_env": False}
    refused = pytest.raises(AfterrunError, match=r"def get_order.*afterrun.tool\(agent\)")
    with nullcontext() if is_accepted else refused:
        check_marks(report, project.root, {"get_order"})
