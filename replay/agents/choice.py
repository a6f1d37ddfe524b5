"""From afterrun.yaml and the flags of `run` to an agent."""

from dataclasses import dataclass

from afterrun.errors import AfterrunError
from afterrun.project import Config, Project
from afterrun.replay.agents.agent import Agent
from afterrun.replay.agents.process import Launcher
from afterrun.replay.agents.python import PythonAgent


@dataclass(frozen=True)
class AgentChoice:
    """The flags. It is plain data, stored with a run so that `--resume` makes the same agent."""

    agent: str | None = None
    timeout: float | None = None


def agent_for(project: Project, config: Config, choice: AgentChoice) -> Agent:
    if not (name := choice.agent or config.agent):
        raise AfterrunError(
            "no agent to run. Add `agent: MODULE:FUNCTION` to afterrun.yaml, or pass --agent."
        )
    launcher = Launcher(project.root, config.env, choice.timeout or config.timeout)
    return PythonAgent(name, launcher, config)
