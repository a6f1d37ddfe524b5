"""A scripted model behind Chat Completions, Responses and Anthropic Messages, on loopback.

Like the real APIs, it answers 400 if calls and results are not paired, or if reasoning does not
come back as it was sent. A script is a function from what the model `Seen` to its reply:

    def model(seen):
        if "get_order" not in seen.results:
            return ["One moment.", ("get_order", {"order_id": "A-100"})]
        return f"It is {seen.results['get_order']['status']}."

    with scripted_provider(model) as provider:
        project.run("run", env=provider.variables)

A reply is a text, a call as (name, arguments), THOUGHT, or a list of those. `Raw` is any response.
"""

import gzip
import json
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

from helpers import listening

THOUGHT = object()
TOKENS_IN, TOKENS_OUT = 900, 100
_numbers = count(1)


@dataclass
class Raw:
    status: int
    body: object
    headers: dict = field(default_factory=dict)


@dataclass
class Seen:
    """One request, in the same form for every API."""

    api: str
    body: dict
    system: str = ""
    tools: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """Each is (role, text), ("call", name, arguments) or ("result", name, value)."""

    @property
    def said(self):
        """The user's last message."""
        return [step[1] for step in self.steps if step[0] == "user"][-1]

    @property
    def results(self):
        """The latest result of each tool since the user's last message."""
        start = max((at for at, step in enumerate(self.steps) if step[0] == "user"), default=0)
        return {step[1]: step[2] for step in self.steps[start:] if step[0] == "result"}

    @property
    def outline(self):
        """The steps as one line, such as `user call:get_order result:get_order assistant`."""
        return " ".join(
            f"{step[0]}:{step[1]}" if step[0] in ("call", "result") else step[0]
            for step in self.steps
        )


class Refused(Exception):
    pass


@contextmanager
def scripted_provider(model):
    """Serve a script. The server has `variables` for an agent, `seen`, and `refusals`."""
    stored = {}

    def answer(post):
        path = post.path.partition("?")[0]
        if path.endswith("/conversations"):
            stored[made := _id("conv")] = []
            return 200, {"id": made, "object": "conversation", "created_at": 1, "metadata": {}}, {}
        kinds = {"/chat/completions": _Chat, "/responses": _Responses, "/v1/messages": _Messages}
        kind = next((kind for end, kind in kinds.items() if path.endswith(end)), None)
        if kind is None:
            return 200, {"path": post.path, "input_tokens": 7, "data": []}, {}
        api = kind(json.loads(post.body), stored)
        try:
            api.read()
            api.expect_no_open_call()
        except Refused as refusal:
            server.refusals.append(str(refusal))
            error = {"type": "invalid_request_error", "message": str(refusal)}
            return 400, {"type": "error", "error": error}, {}
        server.seen.append(api.seen)
        if isinstance(parts := model(api.seen), Raw):
            return parts.status, parts.body, parts.headers
        reply = api.reply(parts if isinstance(parts, list) else [parts])
        if api.body.get("stream"):
            return 200, "".join(api.stream(reply)), {"Content-Type": "text/event-stream"}
        if "gzip" in post.headers.get("Accept-Encoding", ""):
            return 200, gzip.compress(json.dumps(reply).encode()), {"Content-Encoding": "gzip"}
        return 200, reply, {}

    with listening(answer) as server:
        server.seen, server.refusals = [], []
        server.variables = {
            "OPENAI_BASE_URL": f"{server.url}/v1",
            "ANTHROPIC_BASE_URL": server.url,
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), "key-of-the-scripted-model"),
        }
        yield server


class _Api:
    def __init__(self, body, stored):
        self.body, self.stored, self.open, self.called = body, stored, {}, set()
        tools = [tool.get("function", tool).get("name") for tool in body.get("tools") or []]
        self.seen = Seen(type(self).__name__[1:].lower(), body, tools=tools)

    def say(self, role, content):
        if role in ("system", "developer"):
            self.seen.system += _text(content)
        elif _text(content):
            self.seen.steps.append((role, _text(content)))

    def call(self, id, name, arguments):
        _require(id not in self.called, f"two calls have the id {id}")
        self.called.add(id)
        self.open[id] = name
        self.seen.steps.append(("call", name, _parsed(arguments)))

    def result(self, id, content):
        _require(id in self.open, f"no call waits for the result {id}")
        _require(isinstance(content, str | list), "a result must be text")
        self.seen.steps.append(("result", self.open.pop(id), _parsed(_text(content))))

    def expect_no_open_call(self):
        _require(not self.open, f"these calls have no result: {self.open}")


class _Chat(_Api):
    def read(self):
        _require(self.body.get("stream") or "stream_options" not in self.body, "not a stream")
        for message in self.body["messages"]:
            if message["role"] == "tool":
                self.result(message["tool_call_id"], message["content"])
                continue
            self.expect_no_open_call()
            _require(message.get("tool_calls") != [], "tool_calls is empty")
            self.say(message["role"], message.get("content"))
            for call in message.get("tool_calls") or []:
                self.call(call["id"], call["function"]["name"], call["function"]["arguments"])

    def reply(self, parts):
        calls = [
            {"id": _id("call"), "type": "function", "function": _function(*part)}
            for part in parts
            if isinstance(part, tuple)
        ]
        words = "".join(part for part in parts if isinstance(part, str)) or None
        message = {"role": "assistant", "content": words} | ({"tool_calls": calls} if calls else {})
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if calls else "stop",
        }
        usage = {"prompt_tokens": TOKENS_IN, "completion_tokens": TOKENS_OUT}
        about = {"id": _id("chatcmpl"), "object": "chat.completion", "created": 1}
        usage["total_tokens"] = TOKENS_IN + TOKENS_OUT
        return about | {"model": self.body["model"], "choices": [choice], "usage": usage}

    def stream(self, reply):
        def chunk(delta, finish=None):
            return _event(
                about | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
            )

        about = {key: reply[key] for key in ("id", "created", "model")}
        about["object"] = "chat.completion.chunk"
        [choice] = reply["choices"]
        yield chunk({"role": "assistant", "content": ""})
        yield from (chunk({"content": piece}) for piece in _pieces(choice["message"]["content"]))
        for index, call in enumerate(choice["message"].get("tool_calls", [])):
            opening = call | {"index": index, "function": call["function"] | {"arguments": ""}}
            yield chunk({"tool_calls": [opening]})
            for piece in _pieces(call["function"]["arguments"]):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        yield chunk({}, choice["finish_reason"])
        if (self.body.get("stream_options") or {}).get("include_usage"):
            yield _event(about | {"choices": [], "usage": reply["usage"]})
        yield "data: [DONE]\n\n"


class _Responses(_Api):
    def read(self):
        body, given = self.body, self.body["input"]
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        conversation = body.get("conversation")
        self.conversation = conversation["id"] if isinstance(conversation, dict) else conversation
        thread = body.get("previous_response_id") or self.conversation
        self.items = [*(self.look_up(thread) if thread else []), *map(self.whole, given)]
        ids = [item["id"] for item in self.items if item.get("id")]
        _require(len(ids) == len(set(ids)), "an item is there twice")
        self.say("system", body.get("instructions"))
        for item in self.items:
            kind, needed = item.get("type", "message"), self.stored.get(("after", item.get("id")))
            _require(not needed or needed in ids, f"{item.get('id')} lacks its reasoning item")
            if kind == "message":
                self.say(item["role"], item["content"])
            elif kind == "function_call":
                self.call(item["call_id"], item["name"], item["arguments"])
            elif kind == "function_call_output":
                self.result(item["call_id"], item["output"])

    def look_up(self, id):
        _require(id in self.stored, f"{id} was not found")
        return self.stored[id]

    def whole(self, item):
        is_bare = item.get("type") == "reasoning" and not item.get("encrypted_content")
        return self.look_up(item["id"]) if is_bare or item.get("type") == "item_reference" else item

    def reply(self, parts):
        output, thought = [], None
        for part in parts:
            if part is THOUGHT:
                item = {"type": "reasoning", "id": (thought := _id("rs")), "summary": []}
                if "reasoning.encrypted_content" in (self.body.get("include") or []):
                    item["encrypted_content"] = "sealed"
                output.append(item)
                continue
            if isinstance(part, str):
                content = [{"type": "output_text", "text": part, "annotations": []}]
                item = {
                    "type": "message",
                    "id": _id("msg"),
                    "role": "assistant",
                    "content": content,
                }
            else:
                item = {"type": "function_call", "id": _id("fc"), "call_id": _id("call")}
                item |= _function(*part)
            output.append(item | {"status": "completed"})
            self.stored["after", item["id"]] = thought
        made = _id("resp")
        if self.body.get("store") is not False:
            self.stored.update({item["id"]: item for item in output})
            self.stored[made] = self.stored[self.conversation] = self.items + output
        usage = {
            "input_tokens": TOKENS_IN,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": TOKENS_OUT,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": TOKENS_IN + TOKENS_OUT,
        }
        about = {"id": made, "object": "response", "created_at": 1, "model": self.body["model"]}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return about | tools | {"status": "completed", "output": output, "usage": usage}

    def stream(self, reply):
        def event(kind, **fields):
            fields |= {"type": f"response.{kind}", "sequence_number": next(sequence)}
            return _event(fields, named=True)

        sequence = count()
        yield event(
            "created", response=reply | {"status": "in_progress", "output": [], "usage": None}
        )
        for index, item in enumerate(reply["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {"message": {"content": []}, "function_call": {"arguments": ""}}
            yield event(
                "output_item.added", output_index=index, item=item | empty.get(item["type"], {})
            )
            if item["type"] == "message":
                [part], at = item["content"], at | {"content_index": 0}
                yield event("content_part.added", part=part | {"text": ""}, **at)
                for piece in _pieces(part["text"]):
                    yield event("output_text.delta", delta=piece, logprobs=[], **at)
                yield event("output_text.done", text=part["text"], logprobs=[], **at)
                yield event("content_part.done", part=part, **at)
            elif item["type"] == "function_call":
                for piece in _pieces(item["arguments"]):
                    yield event("function_call_arguments.delta", delta=piece, **at)
                yield event("function_call_arguments.done", arguments=item["arguments"], **at)
            yield event("output_item.done", output_index=index, item=item)
        yield event("completed", response=reply)


class _Messages(_Api):
    def read(self):
        self.say("system", self.body.get("system"))
        for message in self.body["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            _require(blocks, "a message is empty")
            if message["role"] == "assistant":
                self.expect_no_open_call()
            signatures = [block["signature"] for block in blocks if block["type"] == "thinking"]
            for block in blocks:
                if block["type"] == "tool_result":
                    self.result(block["tool_use_id"], block.get("content", ""))
                elif block["type"] == "tool_use":
                    _require(isinstance(block["input"], dict), "a call's input must be an object")
                    needed = self.stored.get(block["id"])
                    _require(not needed or needed in signatures, "a call lacks its thinking")
                    self.call(block["id"], block["name"], block["input"])
                elif block["type"] == "thinking":
                    _require(
                        self.stored.get(block["signature"]) == block["thinking"], "bad signature"
                    )
                elif block["type"] == "text":
                    _require(block["text"], "a text is empty")
                    _require(message["role"] != "user" or not self.open, "results must come first")
                    self.say(message["role"], block["text"])
            if message["role"] == "user":
                self.expect_no_open_call()

    def reply(self, parts):
        content, signature = [], None
        for part in parts:
            if part is THOUGHT:
                self.stored[signature := _id("sig")] = words = "Let me think about it."
                content.append({"type": "thinking", "thinking": words, "signature": signature})
            elif isinstance(part, str):
                content.append({"type": "text", "text": part})
            else:
                self.stored[made := _id("toolu")] = signature
                content.append({"type": "tool_use", "id": made, "name": part[0], "input": part[1]})
        stop = "tool_use" if any(isinstance(part, tuple) for part in parts) else "end_turn"
        about = {
            "id": _id("msg"),
            "type": "message",
            "role": "assistant",
            "model": self.body["model"],
        }
        usage = {"input_tokens": TOKENS_IN, "output_tokens": TOKENS_OUT}
        return about | {
            "content": content,
            "stop_reason": stop,
            "stop_sequence": None,
            "usage": usage,
        }

    def stream(self, reply):
        def event(kind, **fields):
            return _event({"type": kind, **fields}, named=True)

        so_far = {
            "content": [],
            "stop_reason": None,
            "usage": reply["usage"] | {"output_tokens": 1},
        }
        yield event("message_start", message=reply | so_far)
        yield event("ping")
        for index, block in enumerate(reply["content"]):
            if block["type"] == "tool_use":
                empty, written = {"input": {}}, _pieces(_function(0, block["input"])["arguments"])
                deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in written]
            else:
                key = block["type"]
                empty = {name: "" for name in block if name != "type"}
                deltas = [{"type": f"{key}_delta", key: piece} for piece in _pieces(block[key])]
                if key == "thinking":
                    deltas.append({"type": "signature_delta", "signature": block["signature"]})
            yield event("content_block_start", index=index, content_block=block | empty)
            yield from (event("content_block_delta", index=index, delta=one) for one in deltas)
            yield event("content_block_stop", index=index)
        ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
        yield event("message_delta", delta=ending, usage={"output_tokens": TOKENS_OUT})
        yield event("message_stop")


def _require(condition, problem):
    if not condition:
        raise Refused(problem)


def _id(kind):
    return f"{kind}_{next(_numbers):06}"


def _function(name, arguments):
    return {
        "name": name,
        "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments),
    }


def _text(content):
    return (
        "".join(part.get("text", "") for part in content)
        if isinstance(content, list)
        else content or ""
    )


def _parsed(text):
    with suppress(ValueError, TypeError):
        return json.loads(text)
    return text


def _pieces(text):
    return [text[at : at + 7] for at in range(0, len(text or ""), 7)]


def _event(fields, named=False):
    name = f"event: {fields['type']}\n" if named else ""
    return f"{name}data: {json.dumps(fields)}\n\n"
