"""OpenAI's Responses API, in which the agent or the provider may keep the conversation."""

from collections.abc import Collection

from afterrun.collector.attributes import mapping, sequence, text
from afterrun.collector.messages import read_definitions
from afterrun.model.transcript import ToolDefinition
from afterrun.model.values import Json
from afterrun.replay.gateway.apis.protocol import (
    Api,
    AskedCall,
    Body,
    Round,
    Unsupported,
    arguments_in,
    in_order,
    refuse_hosted_servers,
)

_CALLS = ("function_call", "custom_tool_call")
# The agent carries these out itself, and their results have forms that no rule can give.
_ACTIONS = ("shell_call", "local_shell_call", "apply_patch_call", "computer_call")
_LAST_EVENTS = ("response.completed", "response.incomplete")


class Responses(Api):
    path = "/responses"
    items_key = "input"

    def items(self, request: Body) -> list[Json]:
        given = request.get("input")
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        return list(sequence(given))

    def prepared(self, request: Body, allowed: Collection[str]) -> Body:
        servers = [
            tool.get("server_label") for tool in _tools(request) if tool.get("type") == "mcp"
        ]
        refuse_hosted_servers(servers, allowed)
        # A reply in the background would reach the agent by another route, with its calls.
        return {key: value for key, value in request.items() if not key.startswith("background")}

    def offered(self, request: Body) -> dict[str, ToolDefinition] | None:
        tools = _tools(request)
        kinds = [one.get("type") for one in (*tools, *map(mapping, self.items(request)))]
        if request.get("prompt") or "tool_search" in kinds or "additional_tools" in kinds:
            return None
        members = [inner for tool in tools for inner in sequence(tool.get("tools")) or [tool]]
        return {tool.name: tool for tool in read_definitions(members)}

    def continued(self, request: Body, rounds: list[Round]) -> Body:
        if rounds and request.get("conversation"):  # The provider has added the rest to it.
            return request | {"input": self.result_items(rounds[-1])}
        return super().continued(request, rounds)

    def thread(self, request: Body) -> str | None:
        return text(request, "previous_response_id") or _conversation(request)

    def threads_after(self, last: Round) -> list[str]:
        return list(filter(None, [text(last.reply, "id"), _conversation(last.request)]))

    def joined(self, events: list[Body]) -> Body | None:
        last = next((one for one in reversed(events) if one.get("type") in _LAST_EVENTS), None)
        if last is None:
            return None
        # Some providers leave the items out of the last event.
        done = [one.get("item") for one in events if one.get("type") == "response.output_item.done"]
        reply = mapping(last.get("response"))
        return reply | {"output": reply.get("output") or done}

    def calls(self, reply: Body) -> list[AskedCall]:
        return [
            AskedCall(
                str(item.get("call_id")),
                str(item.get("name")),
                {"input": item["input"]}
                if "input" in item
                else arguments_in(item.get("arguments")),
                item,
            )
            for item in _output(reply)
            if item.get("type") in _CALLS
        ]

    def check(self, reply: Body, allowed: Collection[str]) -> None:
        output = _output(reply)
        done = [one.get("call_id") for one in output if str(one.get("type")).endswith("_output")]
        for item in output:
            tool = str(item.get("type")).removesuffix("_call")
            is_the_agents = item.get("type") in _ACTIONS and item.get("call_id") not in done
            if is_the_agents and tool not in allowed:
                raise Unsupported(
                    f"the model used the built-in tool {tool}, which the environment cannot "
                    f"answer. If it is safe to run, list {tool} under `unwrapped` in afterrun.yaml"
                )

    def without(self, reply: Body, ids: Collection[str]) -> Body:
        return reply | {"output": [item for item in _output(reply) if not _is_call(item, ids)]}

    def shown_events(self, events: list[Body], last: Round, usage: Json, asked: Body) -> list[Body]:
        hidden = {
            event["output_index"]
            for event in events
            if _is_call(mapping(event.get("item")), last.hidden_ids) and "output_index" in event
        }
        shown: list[Body] = []
        for event in events:
            changes: Body = {"sequence_number": len(shown)} if "sequence_number" in event else {}
            if isinstance(at := event.get("output_index"), int):
                if at in hidden:
                    continue
                changes["output_index"] = at - sum(other < at for other in hidden)
            if reply := mapping(event.get("response")):
                counts = {"usage": usage} if reply.get("usage") else {}
                changes["response"] = self.without(reply, last.hidden_ids) | counts
            shown.append(event | changes)
        return shown

    def error_event(self, error: Body) -> Body:
        return error | super().error_event(error)

    def said(self, one: Round) -> list[Json]:
        output = _output(one.reply)
        if one.request.get("store") is not False:
            return list(output)
        # The provider would look up reasoning that has no content, and it has stored none.
        kept = [item for item in output if not _is_bare_reasoning(item)]
        return list(kept if len(kept) == len(output) else map(_without_id, kept))

    def result_items(self, one: Round) -> list[Json]:
        return [
            {"type": f"{r.call.entry['type']}_output", "call_id": r.call.id, "output": r.text}
            | ({"caller": r.call.entry["caller"]} if r.call.entry.get("caller") else {})
            for r in one.results
        ]

    def completed(self, items: list[Json], last: Round) -> list[Json]:
        def id_of(item: Body) -> Json:
            return item.get("call_id") or call_ids.get(str(item.get("id")))

        call_ids = {str(call.entry.get("id")): call.id for call in last.calls}
        order, sent = [call.id for call in last.calls], [mapping(one).get("id") for one in items]
        hidden = [result.call.entry for result in last.results]
        # The provider refuses a call that has its id, but not the reasoning that led to it.
        reasoning = (one for one in _output(last.reply) if one.get("type") == "reasoning")
        if any(one.get("id") not in sent for one in reasoning):
            hidden = list(map(_without_id, hidden))
        kinds = [str(mapping(item).get("type")) for item in items]
        at = next((n for n, kind in enumerate(kinds) if kind.endswith("_output")), len(items))
        calls = in_order(items[:at], list(hidden), order, id_of)
        return calls + self.resumed(items[at:], last)


def _tools(request: Body) -> list[Body]:
    return list(map(mapping, sequence(request.get("tools"))))


def _output(reply: Body) -> list[Body]:
    return list(map(mapping, sequence(reply.get("output"))))


def _conversation(request: Body) -> str | None:
    return text(mapping(request.get("conversation")), "id") or text(request, "conversation")


def _is_call(item: Body, ids: Collection[str]) -> bool:
    return item.get("type") in _CALLS and str(item.get("call_id")) in ids


def _is_bare_reasoning(item: Body) -> bool:
    has_content = item.get("encrypted_content") or item.get("content")
    return item.get("type") == "reasoning" and not has_content


def _without_id(item: Body) -> Body:
    return {key: value for key, value in item.items() if key != "id"}
