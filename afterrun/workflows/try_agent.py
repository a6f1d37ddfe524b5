"""The workflow of `afterrun try`: one trial of a message, which is neither graded nor stored."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from afterrun.errors import AfterrunError
from afterrun.model.transcript import Transcript
from afterrun.model.values import Json, one_line
from afterrun.project.settings import Project
from afterrun.project.yaml_files import YamlFile
from afterrun.replay.agents import AgentChoice, choose_agent
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.simulators.registry import load_rules
from afterrun.replay.tasks.task import Task, find_tasks
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.server import TrialServer

# These keys of a task belong to its own conversation.
_NOT_BORROWED = ("history", "user", "graders", "reference")


@dataclass(frozen=True)
class Tryout:
    """What came of trying the agent."""

    ending: Ending
    transcript: Transcript
    advice: list[str]
    """What the user should know, or change."""


def try_agent(
    project: Project, messages: Sequence[str], choice: AgentChoice, like_task: str | None
) -> Tryout:
    """Send the messages to the agent in one trial.

    The environment is that of `like_task`, or else an empty one, in which a tool call is a gap.
    Either way, no tool runs that would not run in `afterrun run`.
    """
    config = project.config()
    if not (choice.agent or config.agent):
        raise AfterrunError(
            "no agent to try. Add the `agent` entry to afterrun.yaml. `afterrun init` proposes "
            "one where it can."
        )
    rebuilt = None if choice.agent else getattr(config.agent, "rebuilt", None)
    if rebuilt and not (rebuilt.system or like_task):
        raise AfterrunError(
            "a rebuilt agent takes its prompt and its tools from a task. Name one with --task."
        )
    task = _task(project, messages, like_task)
    agent = choose_agent(project, config, choice, [task] if like_task or task.fixture else [])
    with TrialServer.start() as server, closing(agent):
        agent.check(server.url, [task], task.tool_names - set(config.unwrapped))
        attempt = Attempt(task, config.prices)
        attempt.unwrapped = config.unwrapped
        with closing(attempt.environment), server.hosting(attempt) as url:
            ending = agent.run_trial(attempt, url)
    has_answered = ending.kind == "answered"
    transcript = attempt.episode(ending.text if has_answered else None).transcript
    advice = _advice(attempt, ending, like_task)
    if not rebuilt and (withheld := sorted(Policy(project, config).withheld)):
        advice.append(
            f"Trials do not get these variables of .env: {one_line(', '.join(withheld), 400)}. "
            "List those that are safe and that the agent needs, such as its model's name, under "
            "`env` in afterrun.yaml."
        )
    if has_answered and not (attempt.handicap or attempt.calls or config.intercept or rebuilt):
        advice.append(
            "No tool call reached Afterrun. If the agent called a tool, its own code ran. To have "
            "Afterrun answer instead, add `intercept: model` to afterrun.yaml, or mark the tool."
        )
    if has_answered and "model" in config.intercept and not (rebuilt or transcript.llm_calls):
        advice.append(
            "The agent answered without asking its model. If it should have, check that it got the "
            "message, and that this was its final answer."
        )
    for call in transcript.tool_calls if not like_task else ():
        # A gap's message is long advice on a task, and there is none here.
        if (call.error or "").startswith(f"no answer for {call.name}("):
            call.error = "Afterrun has no data to answer this call with"
    return Tryout(ending, transcript, advice + (transcript.warnings if has_answered else []))


def _task(project: Project, messages: Sequence[str], like_task: str | None) -> Task:
    own: dict[str, Json] = {"input": messages[0], "turns": list(messages[1:])}
    if like_task is None:
        file = YamlFile(project.tasks_dir / "try.yaml", own)
        return Task.of(file, load_rules(project.rules_path))
    task, *others = find_tasks(project, [like_task])
    if others:
        raise AfterrunError(f"--task {like_task} names several tasks. Name one.")
    borrowed = {key: value for key, value in task.file.data.items() if key not in _NOT_BORROWED}
    borrowed["recorded"] = (borrowed.get("recorded") or {}) | {"replies": []}
    return Task.of(YamlFile(task.file.path, borrowed | own), task.rules)


def _advice(attempt: Attempt, ending: Ending, like_task: str | None) -> list[str]:
    advice = []
    if ending.kind == "timed out":
        advice.append("If the agent needs longer, raise `timeout` in afterrun.yaml.")
    elif ending.kind == "outage":
        advice.append("Try again later, or check the provider's address.")
    elif ending.kind == "crashed":
        advice.append(
            "If it does not crash elsewhere, it may lack a variable. A trial gets the keys of its "
            "model's provider, and the variables that afterrun.yaml lists under `env`."
        )
    elif ending.kind == "answered" and not ending.text:
        advice.append("The answer is empty. For a web app, check `agent.answer` in afterrun.yaml.")
    if attempt.first_gap is not None and not like_task:
        tool = attempt.calls[attempt.first_gap].name
        advice.append(
            f"The real {tool} did not run. A task brings the data to answer it with: make one "
            "with `afterrun promote`, and pass it with --task."
        )
    if attempt.doubt:
        advice.append(f"The trial differed from production: {attempt.doubt[1].rstrip('.')}.")
    return advice
