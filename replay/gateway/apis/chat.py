"""OpenAI's Chat Completions API, which many other providers serve too."""

from collections.abc import Collection
from copy import deepcopy

from afterrun.collector.attributes import mapping, sequence
from afterrun.model.values import Json
from afterrun.replay.gateway.apis.protocol import (
    DONE,
    Api,
    AskedCall,
    Body,
    Round,
    Unsupported,
    arguments_in,
    in_order,
)

# Some providers repeat these in every chunk, so their pieces must not be joined.
_WHOLE_FIELDS = ("role", "id", "type", "name", "format")
# Providers refuse these fields of their own replies when a request repeats them.
_OUTPUT_ONLY = ("annotations", "index", "audio")


class ChatCompletions(Api):
    path = "/chat/completions"
    names_events = False

    def prepared(self, request: Body, allowed: Collection[str]) -> Body:
        if request.get("n") not in (None, 1) and self.offered(request):
            raise Unsupported(
                "the agent asks for several choices that may call tools, and the environment "
                "cannot know which it will take. Mark its tools instead of using `intercept`"
            )
        if not request.get("stream"):
            return request
        # A stream has token counts only if they are asked for.
        options = mapping(request.get("stream_options")) | {"include_usage": True}
        return request | {"stream_options": options}

    def joined(self, events: list[Body]) -> Body | None:
        reply: Body = {}
        message: Body = {"role": "assistant", "content": None}
        calls = _StreamedCalls()
        finish = None
        for event in events:
            reply |= {key: value for key, value in event.items() if value}
            if choice := _first_choice(event):
                delta = dict(mapping(choice.get("delta")))
                for piece in sequence(delta.pop("tool_calls", None)):
                    _add_piece(calls.owner_of(mapping(piece)), mapping(piece))
                _add_piece(message, delta)
                finish = choice.get("finish_reason") or finish
        if not finish and DONE not in reply:
            return None
        message |= {"tool_calls": calls.calls} if calls.calls else {}
        return reply | {"choices": [{"index": 0, "message": message, "finish_reason": finish}]}

    def calls(self, reply: Body) -> list[AskedCall]:
        message = _message(reply)
        entries = list(map(mapping, sequence(message.get("tool_calls"))))
        if not entries and (old_form := mapping(message.get("function_call"))):
            entries = [old_form]
        calls = []
        for entry in entries:
            custom = mapping(entry.get("custom"))
            tool = custom or mapping(entry.get("function")) or entry
            name = str(tool.get("name"))
            given = {"input": tool.get("input")} if custom else arguments_in(tool.get("arguments"))
            calls.append(AskedCall(_id_of(entry), name, given, entry))
        return calls

    def without(self, reply: Body, ids: Collection[str]) -> Body:
        shown = deepcopy(reply)
        message = _message(shown)
        if entries := sequence(message.get("tool_calls")):
            message["tool_calls"] = [one for one in entries if _id_of(mapping(one)) not in ids]
        elif ids:
            message.pop("function_call", None)
        return shown

    def shown_events(self, events: list[Body], last: Round, usage: Json, asked: Body) -> list[Body]:
        wants_usage = mapping(asked.get("stream_options")).get("include_usage")
        kept = [at for at, call in enumerate(last.calls) if call.id not in last.hidden_ids]
        calls, shown = _StreamedCalls(), []
        for event in deepcopy(events):
            if event.get("usage"):
                if not wants_usage and not event.get("choices"):
                    continue
                event["usage"] = usage
            delta = mapping(_first_choice(event).get("delta"))
            if last.results and (pieces := sequence(delta.pop("tool_calls", None))):
                placed = [(calls.position_of(mapping(one)), mapping(one)) for one in pieces]
                if own := [one | {"index": kept.index(at)} for at, one in placed if at in kept]:
                    delta["tool_calls"] = own
            shown.append(event)
        return shown

    def error_event(self, error: Body) -> Body:
        return {"error": error}

    def said(self, one: Round) -> list[Json]:
        message = _repeatable(_message(one.reply))
        if "tool_calls" in message:
            message["tool_calls"] = [_repeatable(call.entry) for call in one.calls]
        return [{"role": "assistant", "content": None} | message]

    def result_items(self, one: Round) -> list[Json]:
        if not _message(one.reply).get("tool_calls"):
            return [
                {"role": "function", "name": r.call.name, "content": r.text} for r in one.results
            ]
        return [{"role": "tool", "tool_call_id": r.call.id, "content": r.text} for r in one.results]

    def completed(self, items: list[Json], last: Round) -> list[Json]:
        order = [call.id for call in last.calls]
        at = next((n for n, item in enumerate(items) if mapping(item).get("tool_calls")), None)
        if at is None:
            return items
        hidden = [_repeatable(result.call.entry) for result in last.results]
        calls = in_order(sequence(items[at]["tool_calls"]), hidden, order, _id_of)
        results = in_order(
            items[at + 1 :], self.result_items(last), order, lambda one: one.get("tool_call_id")
        )
        return [*items[:at], items[at] | {"tool_calls": calls}, *results]


class _StreamedCalls:
    """Finds the call to which each streamed piece belongs.

    Pieces normally carry their call's `index`. Some providers leave it out, or give every call the
    index 0, and then a new id starts a new call.
    """

    def __init__(self) -> None:
        self.calls: list[Body] = []
        self._positions: dict[str, int] = {}

    def position_of(self, piece: Body) -> int:
        index, given = str(piece.get("index")), piece.get("id")
        at = self._positions.get(index)
        if at is None or (given and self.calls[at].get("id") not in (None, given)):
            at = self._positions[index] = len(self.calls)
            self.calls.append({"id": given, "type": piece.get("type") or "function"})
        return at

    def owner_of(self, piece: Body) -> Body:
        return self.calls[self.position_of(piece)]


def _add_piece(whole: Body, piece: Body) -> None:
    for key, value in piece.items():
        known = whole.get(key)
        if isinstance(value, dict):
            whole[key] = mapping(known)
            _add_piece(whole[key], value)
        elif isinstance(value, list):
            whole[key] = sequence(known) + value
        elif isinstance(value, str) and isinstance(known, str) and known:
            whole[key] = known if key in _WHOLE_FIELDS else known + value
        elif value is not None:
            whole[key] = value


def _first_choice(body: Body) -> Body:
    choices = map(mapping, sequence(body.get("choices")))
    return next((choice for choice in choices if not choice.get("index")), {})


def _message(reply: Body) -> Body:
    return mapping(_first_choice(reply).get("message"))


def _id_of(entry: Body) -> str:
    """Return a call's id. The old `function_call` form has none, and goes by its name."""
    return str(entry.get("id") or (mapping(entry.get("function")) or entry).get("name"))


def _repeatable(fields: Body) -> Body:
    return {k: v for k, v in fields.items() if v not in (None, []) and k not in _OUTPUT_ONLY}
