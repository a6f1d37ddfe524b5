"""Messages in OpenAI's chat form, as tasks hold them and agents get them."""

from afterrun.model.transcript import Message
from afterrun.model.values import Json, as_text


def as_chat(messages: list[Message]) -> list[dict[str, Json]]:
    """That form needs an id and a result for every call."""
    chat: list[dict[str, Json]] = []
    for message in (message for message in messages if not message.nested):
        entry: dict[str, Json] = {"role": message.role, "content": message.content}
        chat.append(entry)
        for call in message.tool_calls:
            call_id = call.id or f"call_{len(chat)}"
            function = {"name": call.name, "arguments": as_text(call.arguments or {})}
            entry.setdefault("tool_calls", []).append(
                {"id": call_id, "type": "function", "function": function}
            )
            shown_to_model = f"Error: {call.error}" if call.error else as_text(call.result)
            chat.append({"role": "tool", "tool_call_id": call_id, "content": shown_to_model})
    return chat
