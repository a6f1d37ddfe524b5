"""Tool loops written by hand on the official SDKs, and a way to try one in this process."""

import json
import os
from contextlib import closing
from unittest.mock import patch

import anthropic
import openai

from afterrun import load_task
from afterrun.graders.catalog import Catalog
from afterrun.project.settings import Project
from afterrun.replay.agents.intercepted import Interception
from afterrun.replay.sandbox.policy import Policy
from afterrun.replay.sandbox.process import Launcher
from afterrun.replay.trials.attempt import Attempt, Ending
from afterrun.replay.trials.server import TrialServer
from afterrun.replay.trials.verdict import decide_trial
from scripted_provider import scripted_provider

PROMPT = "You help with orders."
TOOLS = ["get_order", "update_address", "transfer_to_billing", "clock"]


class Loop:
    """Keeps a conversation, and runs the tools that its model calls. `ran` lists them."""

    def __init__(self, variables, stream=False, tools=TOOLS, client=None, **options):
        self.variables, self.stream, self.tools, self.options = variables, stream, tools, options
        self.items, self.ran, self.usages = [], [], []
        self.client = self.connect({"api_key": variables["OPENAI_API_KEY"]} | (client or {}))

    def connect(self, settings):
        return openai.OpenAI(base_url=self.variables["OPENAI_BASE_URL"], **settings)

    def __call__(self, message):
        self.items.append({"role": "user", "content": message})
        while (answer := self.step()) is None:
            pass
        return answer

    def run(self, name):
        self.ran.append(name)
        return json.dumps({"ran": name})


class Chat(Loop):
    def step(self):
        tools = [
            {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
            for name in self.tools
        ]
        messages = [{"role": "system", "content": PROMPT}, *self.items]
        asked = {"model": "scripted", "messages": messages, "tools": tools} | self.options
        if self.stream:
            with self.client.chat.completions.stream(**asked) as events:
                reply = events.get_final_completion()
        else:
            reply = self.client.chat.completions.create(**asked)
        self.usages.append(reply.usage and reply.usage.prompt_tokens)
        self.items.append(message := reply.choices[0].message)
        for call in message.tool_calls or []:
            result = self.run(call.function.name)
            self.items.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return None if message.tool_calls else message.content


class Responses(Loop):
    """Its conversation is kept by the `agent`, a `chain` of replies or a `conversation`."""

    def __init__(self, variables, keeper="agent", **options):
        super().__init__(variables, **options)
        self.keeper = keeper
        if keeper == "conversation":
            self.options["conversation"] = self.client.conversations.create().id

    def step(self):
        tools = [{"type": "function", "name": name, "parameters": {}} for name in self.tools]
        asked = {"model": "scripted", "instructions": PROMPT, "input": self.items, "tools": tools}
        if self.stream:
            with self.client.responses.stream(**asked | self.options) as events:
                list(events)
                reply = events.get_final_response()
        else:
            reply = self.client.responses.create(**asked | self.options)
        self.usages.append(reply.usage.input_tokens)
        self.items = [*self.items, *reply.output] if self.keeper == "agent" else []
        if self.keeper == "chain":
            self.options["previous_response_id"] = reply.id
        calls = [item for item in reply.output if item.type == "function_call"]
        self.items += [
            {"type": "function_call_output", "call_id": call.call_id, "output": self.run(call.name)}
            for call in calls
        ]
        return None if calls else reply.output_text


class Messages(Loop):
    def connect(self, settings):
        return anthropic.Anthropic(base_url=self.variables["ANTHROPIC_BASE_URL"], **settings)

    def step(self):
        tools = [{"name": name, "input_schema": {"type": "object"}} for name in self.tools]
        asked = {"model": "scripted", "system": PROMPT, "messages": self.items, "tools": tools}
        asked |= {"max_tokens": 500} | self.options
        if self.stream:
            with self.client.messages.stream(**asked) as events:
                reply = events.get_final_message()
        else:
            reply = self.client.messages.create(**asked)
        self.usages.append(reply.usage.input_tokens)
        self.items.append({"role": "assistant", "content": reply.content})
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": self.run(block.name)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        if not results:
            return "".join(block.text for block in reply.content if block.type == "text")
        self.items.append({"role": "user", "content": results})
        return None


class _InThisProcess:
    name = "in this process"

    def __init__(self, make, launcher):
        self.make, self.launcher = make, launcher

    def run_trial(self, attempt, url):
        [overrides] = self.launcher.overrides
        with overrides(url) as given:
            self.given, said = given, attempt.task.spec.input
            try:
                self.agent = self.make(self.launcher.shared_variables() | given.variables)
                while said is not None:
                    said = attempt.next_turn(answer := self.agent(said))["input"]
            except Exception as error:
                return Ending("crashed", repr(error))
        return Ending("answered", answer)

    def close(self):
        pass


def intercepted(project, make, model, **variables):
    """Run one trial of evals/tasks/t.yaml, and return it with the agent and the provider.

    `make` gets the trial's variables, and returns a function from a message to an answer.
    """
    task, config = load_task(project.root / "evals/tasks/t.yaml"), Project(project.root).config()
    with (
        scripted_provider(model) as provider,
        patch.dict(os.environ, provider.variables | variables),
    ):
        interception = Interception(Launcher(Policy(project, config), config.timeout), config)
        inner, attempt = _InThisProcess(make, interception.launcher), Attempt(task, config.prices)
        with (
            TrialServer.start() as server,
            closing(interception.around(inner)) as adapter,
            server.hosting(attempt) as url,
        ):
            ending = adapter.run_trial(attempt, url)
    graders = Catalog(Project(project.root)).build(task.file, "graders")
    trial = decide_trial(attempt, attempt.fault or ending, graders, 0)
    return trial, getattr(inner, "agent", None), provider
