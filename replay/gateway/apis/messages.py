"""Anthropic's Messages API."""

from collections.abc import Collection
from copy import deepcopy

from afterrun.collector.attributes import mapping, sequence
from afterrun.model.values import Json
from afterrun.replay.gateway.apis.protocol import (
    Api,
    AskedCall,
    Body,
    Round,
    arguments_in,
    in_order,
    refuse_hosted_servers,
)


class AnthropicMessages(Api):
    path = "/messages"

    def prepared(self, request: Body, allowed: Collection[str]) -> Body:
        servers = sequence(request.get("mcp_servers"))
        refuse_hosted_servers([mapping(server).get("name") for server in servers], allowed)
        return request

    def unforced(self, request: Body) -> Body:
        choice = {k: v for k, v in mapping(request.get("tool_choice")).items() if k != "name"}
        return request | {"tool_choice": choice | {"type": "auto"}}

    def continued(self, request: Body, rounds: list[Round]) -> Body:
        request = super().continued(request, rounds)
        # Code that the provider runs may have made the call, and waits in its container.
        container = mapping(rounds[-1].reply.get("container")).get("id") if rounds else None
        if container and not request.get("container"):
            return request | {"container": container}
        return request

    def joined(self, events: list[Body]) -> Body | None:
        reply: Body = {}
        blocks: dict[str, Body] = {}
        inputs: dict[str, str] = {}
        for event in deepcopy(events):
            at, delta = str(event.get("index")), mapping(event.get("delta"))
            match event.get("type"):
                case "message_start":
                    reply = mapping(event.get("message"))
                case "content_block_start":
                    blocks[at] = mapping(event.get("content_block"))
                case "content_block_delta" if "partial_json" in delta:
                    inputs[at] = inputs.get(at, "") + str(delta["partial_json"])
                case "content_block_delta" if at in blocks:
                    _add_delta(blocks[at], delta)
                case "message_delta":
                    counts = {k: v for k, v in mapping(event.get("usage")).items() if v is not None}
                    reply |= delta | {"usage": mapping(reply.get("usage")) | counts}
        for at, written in inputs.items():
            if written and at in blocks:
                blocks[at]["input"] = arguments_in(written)
        content = [*sequence(reply.get("content")), *blocks.values()]
        is_whole = any(event.get("type") == "message_stop" for event in events)
        return reply | {"content": content} if is_whole else None

    def calls(self, reply: Body) -> list[AskedCall]:
        blocks = _blocks(reply)
        # A call that the limit on tokens cut off may still hold some of its arguments.
        cut = blocks[-1] if blocks and reply.get("stop_reason") == "max_tokens" else None
        return [
            AskedCall(
                str(block.get("id")),
                str(block.get("name")),
                "" if block is cut else block.get("input"),
                _repeatable(block),
            )
            for block in blocks
            if block.get("type") == "tool_use"
        ]

    def without(self, reply: Body, ids: Collection[str]) -> Body:
        return reply | {"content": [one for one in _blocks(reply) if not _is_call(one, ids)]}

    def shown_events(self, events: list[Body], last: Round, usage: Json, asked: Body) -> list[Body]:
        hidden = {
            event.get("index", -1)
            for event in events
            if _is_call(mapping(event.get("content_block")), last.hidden_ids)
        }
        shown = []
        for event in events:
            if isinstance(at := event.get("index"), int):
                if at in hidden:
                    continue
                event = event | {"index": at - sum(other < at for other in hidden)}
            if message := mapping(event.get("message")):
                so_far = {"output_tokens": mapping(message.get("usage")).get("output_tokens", 0)}
                started = self.without(message, last.hidden_ids)
                event = event | {"message": started | {"usage": mapping(usage) | so_far}}
            elif counts := mapping(event.get("usage")):
                event = event | {"usage": {key: mapping(usage).get(key) for key in counts}}
            shown.append(event)
        return shown

    def said(self, one: Round) -> list[Json]:
        # The provider may write an empty text, and refuses to read one.
        blocks = [block for block in _blocks(one.reply) if block.get("text") != ""]
        return [{"role": "assistant", "content": list(map(_repeatable, blocks))}]

    def result_items(self, one: Round) -> list[Json]:
        blocks = [
            {"type": "tool_result", "tool_use_id": result.call.id, "content": result.text}
            | ({"is_error": True} if result.failed else {})
            for result in one.results
        ]
        return [{"role": "user", "content": blocks}]

    def completed(self, items: list[Json], last: Round) -> list[Json]:
        order, shown = [call.id for call in last.calls], [call.id for call in last.shown_calls]
        holds = [any(_is_call(one, shown) for one in _blocks(mapping(item))) for item in items]
        if True not in holds:
            return items
        at, [own] = holds.index(True), self.result_items(last)
        hidden = [result.call.entry for result in last.results]
        calls = in_order(items[at]["content"], list(hidden), order, lambda one: one.get("id"))
        rest = items[at + 1 :]
        if rest and isinstance(mapping(rest[0]).get("content"), list):
            answers = rest.pop(0)
            results = in_order(
                answers["content"], own["content"], order, lambda one: one.get("tool_use_id")
            )
            own = answers | {"content": results}
        return [*items[:at], items[at] | {"content": calls}, own, *rest]


def _blocks(message: Body) -> list[Body]:
    content = message.get("content")
    return list(map(mapping, content)) if isinstance(content, list) else []


def _is_call(block: Body, ids: Collection[str]) -> bool:
    return block.get("type") == "tool_use" and str(block.get("id")) in ids


def _repeatable(block: Body) -> Body:
    """Return a block as a request may hold it: a call's input must be an object."""
    is_malformed = block.get("type") == "tool_use" and not isinstance(block.get("input"), dict)
    return block | {"input": {}} if is_malformed else block


def _add_delta(block: Body, delta: Body) -> None:
    for key, value in delta.items():
        if key == "citation":
            block["citations"] = [*sequence(block.get("citations")), value]
        elif key in ("text", "thinking"):
            block[key] = f"{block.get(key) or ''}{value}"
        elif key != "type":
            block[key] = value
