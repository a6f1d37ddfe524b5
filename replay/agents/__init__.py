"""The agent adapters, and the one place where a run's adapter is chosen.

An adapter implements `trials.runner.AgentAdapter` for one kind of agent: a Python function, a web
app, a command, or an agent rebuilt from a trace. To add a kind, write its module and give it a case
in `choose_agent`.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from afterrun.errors import AfterrunError
from afterrun.model.values import Json
from afterrun.project.app_settings import AppSettings
from afterrun.project.settings import AgentSettings, Config, Project, RebuiltSettings
from afterrun.replay.agents.command import CommandAgent
from afterrun.replay.agents.context_tools import WithContextCheck
from afterrun.replay.agents.http.adapter import HttpAgent
from afterrun.replay.agents.intercepted import Interception
from afterrun.replay.agents.mcp.adapter import McpReplacement
from afterrun.replay.agents.on_copies import OnCopies
from afterrun.replay.agents.python import PythonAgent
from afterrun.replay.agents.rebuilt import RebuiltAgent
from afterrun.replay.agents.simulated_user import WithSimulatedUser
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.tasks.harness_file import read_prompt
from afterrun.replay.tasks.task import Task
from afterrun.replay.trials.runner import AgentAdapter


@dataclass(frozen=True)
class AgentChoice:
    """The flags of `run` that choose an agent.

    They are stored with a run, so that `--resume` makes the same agent.
    """

    agent: str | None = None
    timeout: float | None = None
    model: str | None = None
    system: str | None = None
    base_url: str | None = None
    simulate_user: bool = False


def choose_agent(
    project: Project, config: Config, choice: AgentChoice, tasks: Sequence[Task] = ()
) -> AgentAdapter:
    """Return the adapter for the agent that the flags name, or else afterrun.yaml.

    The files of `tasks` are hidden from its trials.
    """
    timeout = choice.timeout or config.timeout
    launcher = Launcher(Policy(project, config, [task.file.path for task in tasks]), timeout)
    chosen = _agent_setting(config, choice)
    intercepted = [] if isinstance(chosen, AgentSettings) and chosen.rebuilt else config.intercept
    interception = Interception(launcher, config) if "model" in intercepted else None
    launcher = interception.launcher if interception else launcher
    replacement = McpReplacement(launcher, config) if "mcp" in intercepted else None
    launcher = replacement.launcher if replacement else launcher
    copies = OnCopies(launcher) if any(task.fixture for task in tasks) else None
    launcher = copies.launcher if copies else launcher
    agent: AgentAdapter
    match chosen:
        case str(name):
            agent = PythonAgent(name, launcher, config)
        case AppSettings() as app:
            agent = HttpAgent(app, launcher, config.unwrapped, project.config_file())
        case AgentSettings(command=list(command)) if command:
            agent = CommandAgent(command, launcher, config.unwrapped)
        case AgentSettings(rebuilt=RebuiltSettings() as settings):
            agent = RebuiltAgent(settings, project.root, timeout)
        case _:
            raise AfterrunError(
                "no agent to run. Add `agent: MODULE:FUNCTION` to afterrun.yaml, or pass --agent, "
                "or pass --model to rebuild it from the trace."
            )
    run = interception.around(agent) if interception else agent
    run = replacement.around(run) if replacement else run
    run = copies.around(run) if copies else run
    return WithSimulatedUser(
        run if isinstance(agent, RebuiltAgent) else WithContextCheck(run, project.root),
        config,
        timeout,
        always_simulated=choice.simulate_user,
        # A Python agent's one process lives through every turn, so its time runs on while a
        # simulated user replies.
        shares_clock=isinstance(agent, PythonAgent),
    )


def trial_limits(config: Config, choice: AgentChoice, tasks: list[Task]) -> dict[str, Json]:
    """Return the limits on a trial, for the run's record."""
    limits: dict[str, Json] = {"timeout": float(choice.timeout or config.timeout)}
    if isinstance(chosen := _agent_setting(config, choice), AgentSettings) and chosen.rebuilt:
        limits["max_steps"] = chosen.rebuilt.max_steps
    if choice.simulate_user or any(task.spec.user for task in tasks):
        user = config.simulated_user
        limits |= {"max_turns": user.max_turns, "simulated_user": user.model}
    return limits


def rebuilt_version(
    project: Project, config: Config, choice: AgentChoice, tasks: list[Task]
) -> str | None:
    """Return a digest of a rebuilt agent's server, prompt and harnesses, or None for other agents.

    A prompt that is being tried out is seldom in git, so the commit does not show that it changed.
    """
    chosen = _agent_setting(config, choice)
    if not isinstance(chosen, AgentSettings) or not (settings := chosen.rebuilt):
        return None
    prompt = settings.system and read_prompt(project.root / settings.system)
    read = [settings.base_url, prompt, *(task.harness for task in tasks)]
    return hashlib.sha256(ascii(read).encode()).hexdigest()[:8]


def _agent_setting(config: Config, choice: AgentChoice) -> str | AgentSettings | AppSettings | None:
    """Return the `agent` entry of afterrun.yaml, with the flags applied to it."""
    flags = {"model": choice.model, "system": choice.system, "base_url": choice.base_url}
    if not (given := {name: value for name, value in flags.items() if value is not None}):
        return choice.agent or config.agent
    if choice.agent:
        raise AfterrunError(
            "--model, --system and --base-url are for the rebuilt agent, and --agent names "
            "another. Leave out one or the other."
        )
    configured = config.agent.rebuilt if isinstance(config.agent, AgentSettings) else None
    try:
        return AgentSettings(rebuilt=RebuiltSettings.model_validate(dict(configured or {}) | given))
    except ValidationError:
        raise AfterrunError(
            f"--base-url {choice.base_url} is not a URL. Start it with http:// or https://."
        ) from None
